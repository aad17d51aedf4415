import { createContext, useContext, useEffect, useRef, useState, useSyncExternalStore } from 'react'
import type {
  CallName,
  Counters,
  PanelCalls,
  PanelReply,
  PanelRequest,
  Problem,
  Status,
} from '../../shared/panel.ts'

/** Minimum interval between two `counters` requests. */
const POLL_INTERVAL_MS = 300
const RETRY_DELAY_MS = 1000

export type SendRequest = (request: PanelRequest, signal?: AbortSignal) => Promise<PanelReply>
type Args<Name extends CallName> = PanelCalls[Name]['args']
type Result<Name extends CallName> = PanelCalls[Name]['result']
export type CallDaemon = <Name extends CallName>(
  name: Name,
  args: Args<Name>,
  signal?: AbortSignal,
) => Promise<PanelReply<Result<Name>>>

export function toDetachedReply(error: unknown): { problem: Problem } {
  return { problem: { code: 'detached', message: String(error) } }
}

/** The returned function never rejects: it converts a transport error to a `problem` reply. */
export function createDaemonCaller(send: SendRequest, token?: string): CallDaemon {
  return (name, args, signal) => send({ name, args, token }, signal).catch(toDetachedReply) as never
}

export interface QueryState<Value> {
  /** The last value, which a later problem does not remove. */
  value?: Value
  problem?: Problem
}

function subscribeToVisibility(listener: () => void): () => void {
  document.addEventListener('visibilitychange', listener)
  return () => document.removeEventListener('visibilitychange', listener)
}

/** Long-polls the counters. A hidden tab does not, because a browser allows only six connections per host. */
export function useCounters(callDaemon: CallDaemon | undefined): QueryState<Counters> {
  const [state, setState] = useState<QueryState<Counters>>({})
  const isHidden = useSyncExternalStore(subscribeToVisibility, () => document.hidden)
  useEffect(() => {
    if (!callDaemon || isHidden) return
    const abortController = new AbortController()
    const pollCounters = async (after?: string) => {
      const reply = await callDaemon('counters', { after }, abortController.signal)
      if (abortController.signal.aborted) return
      setState(({ value }) => ({ value, ...reply }))
      if ('value' in reply) setTimeout(() => void pollCounters(reply.value.stamp), POLL_INTERVAL_MS)
      else setTimeout(() => void pollCounters(), RETRY_DELAY_MS)
    }
    void pollCounters()
    return () => abortController.abort()
  }, [callDaemon, isHidden])
  return state
}

export interface DaemonClient {
  /** Sends a request with the user's token. */
  callDaemon: CallDaemon
  /** Changes identity whenever the daemon's state may have changed. */
  counters: Counters
}

export const StatusContext = createContext<Status | undefined>(undefined)

/** `admin` includes every other scope. */
export function useScope(scope: Status['scopes'][number]): boolean {
  const scopes = useContext(StatusContext)?.scopes ?? []
  return scopes.includes(scope) || scopes.includes('admin')
}

export const DaemonContext = createContext<DaemonClient | undefined>(undefined)

export function useDaemon(): DaemonClient {
  const daemon = useContext(DaemonContext)
  if (!daemon) throw new Error('useDaemon requires a DaemonContext provider.')
  return daemon
}

interface QueryOptions {
  /** Set if the result cannot change, so that it is fetched once. */
  isImmutable?: boolean
  /** Also refetches at this interval, for data whose changes do not affect `counters`. */
  intervalMs?: number
}

/** Fetches a read-only call, and refetches it whenever `counters` changes. */
export function useQuery<Name extends CallName>(
  name: Name,
  args: Args<Name>,
  { isImmutable = false, intervalMs }: QueryOptions = {},
): QueryState<Result<Name>> {
  const { callDaemon, counters } = useDaemon()
  const [state, setState] = useState<QueryState<Result<Name>> & { argsJson?: string }>({})
  const argsJson = JSON.stringify(args)
  const refetch = useRef(() => {})
  useEffect(() => {
    const abortController = new AbortController()
    let [isFetching, isStale, isFinal] = [false, false, false]
    // Requests do not overlap, so a slow search cannot accumulate on a busy daemon.
    const fetchValue = async () => {
      isStale = isFetching
      if (isFetching || isFinal) return
      isFetching = true
      const reply = await callDaemon(name, JSON.parse(argsJson) as Args<Name>, abortController.signal)
      if (abortController.signal.aborted) return
      isFetching = false
      isFinal = isImmutable && 'value' in reply
      // The panel reports a lost connection once, and `counters` changes when it is restored.
      if ('value' in reply || reply.problem.code !== 'detached')
        setState((last) => ({
          value: last.argsJson === argsJson ? last.value : undefined,
          ...reply,
          argsJson,
        }))
      if (isStale) await fetchValue()
    }
    refetch.current = () => void fetchValue()
    const timer = intervalMs && setInterval(() => document.hidden || refetch.current(), intervalMs)
    return () => {
      abortController.abort()
      clearInterval(timer)
    }
  }, [callDaemon, name, argsJson, isImmutable, intervalMs])
  useEffect(() => refetch.current(), [counters, callDaemon, name, argsJson])
  return state
}

/** State of a user-initiated call. `runMutation` resolves to the result, or sets `problem` and resolves to undefined. */
export function useMutation(callDaemon: CallDaemon) {
  const [busy, setBusy] = useState(false)
  const [problem, setProblem] = useState<Problem>()
  const runMutation = async <Name extends CallName>(name: Name, args: Args<Name>) => {
    setBusy(true)
    const reply = await callDaemon(name, args)
    setBusy(false)
    setProblem('problem' in reply ? reply.problem : undefined)
    return 'value' in reply ? reply.value : undefined
  }
  return { runMutation, busy, problem, clearProblem: () => setProblem(undefined) }
}

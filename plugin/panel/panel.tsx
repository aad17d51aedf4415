import { useMemo, useSyncExternalStore, type ReactNode } from 'react'
import { TASK_STATUSES, type Counters, type Problem } from '../../shared/panel.ts'
import { Badge, Button, CopyButton, ErrorMessage } from './components.tsx'
import { createDaemonCaller, DaemonContext, useCounters, type CallDaemon } from './daemon-client.ts'
import { clearDrafts } from './drafts.ts'
import { EnvironmentContext, useEnvironment, type Environment } from './environment.tsx'
import { MessagesContext, selectMessages, useMessages } from './i18n/index.ts'
import { UnlockForm } from './unlock.tsx'
import { Views } from './views.tsx'

interface PanelProps {
  environment: Environment
  language: string
  /** The reason why a login link failed. */
  loginProblem?: Problem
}

export function Panel({ environment, language, loginProblem }: PanelProps) {
  const { subscribe, readToken } = environment.tokenStore
  const token = useSyncExternalStore(subscribe, readToken)
  return (
    <EnvironmentContext.Provider value={environment}>
      <MessagesContext.Provider value={selectMessages(language)}>
        {/* The key discards the data of the previous token. */}
        <Connection key={token} token={token} loginProblem={loginProblem} />
      </MessagesContext.Provider>
    </EnvironmentContext.Provider>
  )
}

/** Keeps the views mounted, with their last data, while the daemon is unavailable. */
function Connection({ token, loginProblem }: { token?: string; loginProblem?: Problem }) {
  const messages = useMessages()
  const { isEmbedded, send, tokenStore, onLock } = useEnvironment()
  const callDaemon = useMemo<CallDaemon>(
    () => async (name, args, signal) => {
      const reply = await createDaemonCaller(send, token)(name, args, signal)
      if ('problem' in reply && reply.problem.code === 'token') tokenStore.writeToken(undefined, token)
      return reply
    },
    [send, token, tokenStore],
  )
  const canPoll = isEmbedded || token !== undefined
  const { value: counters, problem } = useCounters(canPoll ? callDaemon : undefined)
  const daemon = useMemo(() => counters && { callDaemon, counters }, [callDaemon, counters])
  const isDetached = problem?.code === 'detached'
  const lockPanel = (lockedToken: string) => {
    tokenStore.writeToken(undefined)
    clearDrafts()
    onLock?.(lockedToken)
  }

  let content: ReactNode
  if (isDetached && !counters) content = <StartInstructions />
  else if (token === undefined)
    content = (counters || !canPoll) && (
      <>
        {counters && <QueueCounts counters={counters} />}
        <UnlockForm command={counters?.command ?? 'dsh-sidecar'} loginProblem={loginProblem} />
      </>
    )
  else if (daemon)
    content = (
      <DaemonContext.Provider value={daemon}>
        <Views />
      </DaemonContext.Provider>
    )
  return (
    <>
      <header className="sc-row sc-header">
        <h1>dsh-sidecar</h1>
        <output>{canPoll && <ConnectionState counters={counters} isDetached={isDetached} />}</output>
        {token !== undefined && (
          <span className="sc-end">
            <Button title={messages.lockHint} onClick={() => lockPanel(token)}>
              {messages.lock}
            </Button>
          </span>
        )}
      </header>
      {!isDetached && <ErrorMessage problem={problem} />}
      {content}
      {/* It overlays the page, so that no button moves. */}
      {isDetached && counters && <p className="sc-notice sc-warning sc-toast">{messages.reconnectingHint}</p>}
    </>
  )
}

function ConnectionState({ counters, isDetached }: { counters?: Counters; isDetached: boolean }) {
  const messages = useMessages()
  if (isDetached) return <Badge tone="error">{counters ? messages.reconnecting : messages.detached}</Badge>
  if (!counters) return <Badge tone="neutral">{messages.connecting}</Badge>
  if (!counters.listening) return <Badge tone="warning">{messages.listenerOff}</Badge>
  return <Badge tone="success">{messages.listening}</Badge>
}

function StartInstructions() {
  const messages = useMessages()
  if (!useEnvironment().isEmbedded) return <ErrorMessage problem={{ code: 'detached', message: '' }} />
  return (
    <div className="sc-card">
      <p>{messages.howToStart}</p>
      <CopyButton text="dsh-sidecar serve" />
    </div>
  )
}

function QueueCounts({ counters }: { counters: Counters }) {
  const messages = useMessages()
  return (
    <dl className="sc-row sc-queue">
      {TASK_STATUSES.map((status) => (
        <div key={status}>
          <dt>{messages.status[status]}</dt>
          <dd>{messages.formatCount(counters.queue[status])}</dd>
        </div>
      ))}
    </dl>
  )
}

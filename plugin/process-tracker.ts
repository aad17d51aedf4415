import { randomUUID } from 'node:crypto'
import { existsSync, readdirSync } from 'node:fs'
import { setTimeout as delay } from 'node:timers/promises'
import { readSmallFile } from '../shared/files.ts'
import { hashSecret } from '../shared/home.ts'
import { takeFirstChars } from './text.ts'

export const MARKER_VARIABLE = 'DSH_SIDECAR_RUN'
export const hasProcFilesystem = existsSync('/proc/self/environ')

const MARKER_PATTERN = new RegExp(`(?:^|\0)${MARKER_VARIABLE}=([^\0]*)`)
const RESCAN_INTERVAL_MS = 5
/** Bounds the wait for a process in uninterruptible sleep, which runs no user code after SIGKILL. */
const MAX_SCANS = 400

/** Returns '' if the process has exited or belongs to another user. */
const readProcFile = (pid: string, file: string) => readSmallFile(`/proc/${pid}/${file}`) ?? ''

/** Returns undefined for an exited process. The preceding `comm` field may contain any character. */
function getProcessSessionId(pid: string): string | undefined {
  const stat = readProcFile(pid, 'stat')
  const [state, , , session] = stat.slice(stat.lastIndexOf(')') + 2).split(' ')
  return state === 'Z' ? undefined : session
}

/** Tags the processes of tasks and commands with an environment variable, and kills them by its value. */
export class ProcessTracker {
  readonly bootId = randomUUID()
  readonly #homePrefix: string
  readonly #bootPrefix: string
  #killedOrphans: Promise<KilledProcess[]> | undefined

  constructor(home: string) {
    this.#homePrefix = `${hashSecret(home).slice(0, 16)}:`
    this.#bootPrefix = `${this.#homePrefix}${this.bootId}:`
  }

  getMarkerEnvironment(ownerId: string): Record<string, string> {
    return { [MARKER_VARIABLE]: this.#bootPrefix + ownerId }
  }

  /** Kills the processes that an earlier dsh process started for this home. Runs once. */
  killOrphans(): Promise<KilledProcess[]> {
    return (this.#killedOrphans ??= killMarkedProcesses(
      (marker) => marker.startsWith(this.#homePrefix) && !marker.startsWith(this.#bootPrefix),
    ))
  }

  /** Kills the processes of `ownerId`. Returns their command lines, including those from an earlier boot. */
  async killByOwner(ownerId: string): Promise<string[]> {
    const orphans = (await this.killOrphans()).filter(({ marker }) => marker.endsWith(`:${ownerId}`))
    const killedProcesses = await killMarkedProcesses((marker) => marker === this.#bootPrefix + ownerId)
    return [...orphans, ...killedProcesses].map(({ commandLine }) => commandLine)
  }
}

interface KilledProcess {
  marker: string
  commandLine: string
}

/** Kills whole process sessions: each command is a session leader, and a child may clear its environment. */
async function killMarkedProcesses(matches: (marker: string) => boolean): Promise<KilledProcess[]> {
  const killedProcesses = new Map<string, KilledProcess>()
  const markerBySessionId = new Map<string | undefined, string>()
  for (let scanIndex = 0; hasProcFilesystem && scanIndex < MAX_SCANS; scanIndex++) {
    const pids = readdirSync('/proc').filter((name) => /^\d+$/.test(name))
    for (const pid of pids) {
      const marker = MARKER_PATTERN.exec(readProcFile(pid, 'environ'))?.[1]
      if (marker && matches(marker)) markerBySessionId.set(getProcessSessionId(pid), marker)
    }
    for (const excludedId of [undefined, '0', getProcessSessionId('self')])
      markerBySessionId.delete(excludedId)
    if (markerBySessionId.size === 0) break

    let hasSignalled = false
    for (const pid of pids) {
      const marker = markerBySessionId.get(getProcessSessionId(pid))
      if (!marker) continue
      const commandLine = takeFirstChars(readProcFile(pid, 'cmdline').replaceAll('\0', ' ').trim(), 200)
      try {
        process.kill(Number(pid), 'SIGKILL')
      } catch {
        continue
      }
      hasSignalled = true
      if (commandLine && !killedProcesses.has(pid)) killedProcesses.set(pid, { marker, commandLine })
    }
    if (!hasSignalled) break
    // Polls, because only a parent is notified of an exit, and a process may have forked since the scan.
    await delay(RESCAN_INTERVAL_MS)
  }
  return [...killedProcesses.values()]
}

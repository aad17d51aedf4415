// Reads state from the disk and /proc, independently of the daemon.
import { existsSync, readdirSync, readFileSync } from 'node:fs'
import { basename, join } from 'node:path'
import { DatabaseSync } from 'node:sqlite'
import { listExpectedFiles, type Plan } from './plan.ts'
import { RUN_VARIABLE, type SoakFixture } from './fixture.ts'

/** Line count of each existing file of a task. */
export type LineCounts = Record<string, number>

export function readLineCounts({ root }: SoakFixture, plan: Plan): LineCounts {
  const getPath = (file: string) => join(root, plan.directory, file)
  return Object.fromEntries(
    listExpectedFiles(plan)
      .filter((file) => existsSync(getPath(file)))
      .map((file) => [file, readFileSync(getPath(file), 'utf8').split('\n').length - 1]),
  )
}

/** Returns an empty string if the process has exited. */
function readProc(pid: string, file: string): string {
  try {
    return readFileSync(`/proc/${pid}/${file}`, 'utf8').replaceAll('\0', ' ')
  } catch {
    return ''
  }
}

/** Lists running descendants of any dsh process of this fixture whose command line contains `tag`. */
export function listProcesses({ base, dsh }: SoakFixture, tag = ''): string[] {
  // A sandbox filters the environment, but has mounts from the run's directory.
  const isInRun = (pid: string) =>
    readProc(pid, 'environ').includes(`${RUN_VARIABLE}=${base} `) ||
    new RegExp(`${basename(base)}/[^/]+/sandboxes/`).test(readProc(pid, 'mountinfo'))
  return readdirSync('/proc')
    .filter((pid) => /^\d+$/.test(pid) && Number(pid) !== dsh.pid)
    .map((pid) => ({ pid, command: readProc(pid, 'cmdline') }))
    .filter(({ pid, command }) => command.includes(tag) && isInRun(pid))
    .map(({ pid, command }) => `${pid} ${command.slice(0, 100)}`)
}

/** Omits the workers of the git helper and their sandboxes, which a running dsh keeps for later requests. */
export function listTaskProcesses(fixture: SoakFixture): string[] {
  const processes = listProcesses(fixture).map((line) => ({ line, pid: line.slice(0, line.indexOf(' ')) }))
  const workerPids = processes
    .filter(
      ({ pid }) =>
        readProc(pid, 'environ').includes('SIDECAR_SOURCE=') ||
        readProc(pid, 'cmdline').includes('SIDECAR_SOURCE'),
    )
    .flatMap(({ pid, line }) => [pid, /--target=(\d+)/.exec(line)?.[1]])
  return processes.filter(({ pid }) => !workerPids.includes(pid)).map(({ line }) => line)
}

export interface StoreContents {
  /** Results of `integrity_check` other than "ok". */
  integrityErrors: string[]
  statusById: Map<string, string>
}

export function readStores({ home }: SoakFixture): StoreContents {
  const queryDatabase = (file: string, sql: string) => {
    using db = new DatabaseSync(join(home, file))
    return db.prepare(sql).all()
  }
  return {
    integrityErrors: ['state.db', 'index.db'].flatMap((file) =>
      queryDatabase(file, 'PRAGMA integrity_check')
        .filter((row) => row.integrity_check !== 'ok')
        .map((row) => `${file}: ${String(row.integrity_check)}`),
    ),
    statusById: new Map(
      queryDatabase('state.db', 'SELECT id, status FROM jobs').map(({ id, status }) => [
        String(id),
        String(status),
      ]),
    ),
  }
}

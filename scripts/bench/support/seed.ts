// Generates large stores (dsh logs and database rows) from one real session and task.
import { randomUUID } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { constants, zstdCompressSync, zstdDecompressSync } from 'node:zlib'
import type { Task } from '../../../daemon/tasks/task.ts'
import { storeSearchText } from '../../../daemon/tasks/history.ts'
import { TaskRepository } from '../../../daemon/tasks/repository.ts'
import { SessionRegistry, type SessionRecord } from '../../../daemon/sessions/registry.ts'
import { openStore } from '../../../daemon/database/open.ts'
import type { Json } from '../../harness/client.ts'
import type { Dsh } from '../../harness/dsh.ts'
import { stream, summary, type Reply } from '../../harness/model.ts'
import { writeFiles, type Files } from '../../harness/system.ts'
import { retryAction, range } from './measure.ts'
import type { Probe } from './probe.ts'
import type { Sidecar } from './servers.ts'

const LOG_FILE = 'session.jsonl.zstd'
const TOKENS_PER_TURN = 490
const TITLE = 'Template title'

export interface Template {
  taskId: string
  header: Json
  /** Log records of a short first turn and of a streamed second turn. */
  firstTurn: Json[]
  secondTurn: Json[]
}

interface Session {
  sessionId: string
  cwd: string
}

const getLogDirectory = ({ dshHome }: Dsh, { sessionId, cwd }: Session) =>
  join(dshHome, 'sessions', `-${cwd.replaceAll('/', '-')}--`, sessionId)

const compressFrame = (lines: string) =>
  zstdCompressSync(`${lines}\n`, { params: { [constants.ZSTD_c_checksumFlag]: 1 } })
const toJsonLines = (records: Json[]) => records.map((record) => JSON.stringify(record)).join('\n')

function* parseLog(log: Buffer): Generator<Json> {
  while (log.length > 0) {
    // Node decodes one frame at a time.
    const frame = zstdDecompressSync(log, { info: true }) as unknown as Json
    for (const line of frame.buffer.toString().trimEnd().split('\n')) yield JSON.parse(line)
    log = log.subarray(frame.engine.bytesWritten)
  }
}

export async function recordTemplate(
  { probe, dsh, createDirectory }: Sidecar,
  model: { task(step: Reply): string | Promise<string> },
): Promise<Template> {
  const cwd = createDirectory()
  const answer = summary({ changes: 'Fixed the parser.', verification: 'The tests pass.' })
  const { taskId, sessionId } = await probe.runTask({ cwd, title: TITLE, task: await model.task(answer) })
  await probe.runTask({ cwd, task: await model.task(stream(TOKENS_PER_TURN)) })
  const [header = {}, ...records] = parseLog(
    readFileSync(join(getLogDirectory(dsh, { sessionId, cwd }), LOG_FILE)),
  )
  const offset = records.findIndex(({ type }) => type === 'turn/end') + 1
  return { taskId, header, firstTurn: records.slice(0, offset), secondTurn: records.slice(offset) }
}

function writeLog(dsh: Dsh, { header }: Template, session: Session, ageMs: number, batches: string[]) {
  const record = { ...header, id: session.sessionId, cwd: session.cwd, createdAt: header.createdAt - ageMs }
  writeFiles(getLogDirectory(dsh, session), {
    [LOG_FILE]: Buffer.concat([toJsonLines([record]), ...batches].map(compressFrame)),
  })
}

/** Writes `count` single-turn sessions, distributed over `directories`. */
export function seedSessions(dsh: Dsh, template: Template, directories: string[], count: number) {
  const firstTurn = toJsonLines(template.firstTurn)
  return range(count).map((index) => {
    const session = { sessionId: randomUUID(), cwd: directories[index % directories.length] ?? '' }
    writeLog(dsh, template, session, index + 1, [firstTurn.replaceAll(TITLE, `Fix ticket ${index}`)])
    return session
  })
}

/** Writes one session with at least `eventCount` events. */
export function seedLongLog(dsh: Dsh, template: Template, cwd: string, eventCount: number) {
  const { firstTurn, secondTurn } = template
  const eventsPerTurn = secondTurn.at(-1)?.seq - firstTurn.at(-1)?.seq
  const turns = range(Math.ceil(eventCount / eventsPerTurn)).map((index) => {
    const offsetField = (key: string, value: unknown) => {
      if (key === 'seq' || key === 'seq0') return Number(value) + index * eventsPerTurn
      if (key === 'sourceEventSeqs') return (value as number[]).map((seq) => seq + index * eventsPerTurn)
      if (key === 'turn') return Number(value) + index
      return key === 'id' ? `${String(value)}-${index}` : value
    }
    return secondTurn.map((record) => JSON.stringify(record, offsetField)).join('\n')
  })
  const session = { sessionId: randomUUID(), cwd }
  writeLog(dsh, template, session, 0, [toJsonLines(firstTurn), ...turns])
  return session
}

/** Inserts `count` finished copies of the template task into `sessions`. Requires a stopped daemon. */
export async function seedTasks(home: string, { taskId }: Template, sessions: Session[], count: number) {
  const store = openStore(join(home, 'state.db'))
  const [tasks, registry] = [new TaskRepository(store), new SessionRegistry(store)]
  const task = tasks.get(taskId) as Task
  const record = registry.get(task.sessionId) as SessionRecord
  const names = ['request', 'message', 'record', 'answer'] as const
  const texts = Object.fromEntries(names.map((name) => [name, tasks.readText(taskId, name)]))
  const locations = sessions.map((session) => ({ ...session, workdir: session.cwd }))
  await store.write(() => {
    for (const location of locations) registry.upsert({ ...record, ...location, pooled: false })
    for (const index of range(count)) {
      const id = randomUUID()
      tasks.insert({
        ...task,
        ...locations[index % locations.length],
        id,
        keyHash: null,
        fingerprint: null,
        retryOf: null,
      })
      const finishedTask = tasks.finish(tasks.start(id, 'working') as Task, { status: 'done' }, task.tokens)
      tasks.writeTexts(id, texts)
      storeSearchText(tasks, finishedTask as Task)
    }
  })
  store.close()
}

export function waitUntilIndexed(probe: Probe): Promise<void> {
  return retryAction(async () => {
    const { note } = await probe.callTool('session_list', { limit: 1 })
    if (note) throw new Error(note)
  }, 250)
}

/** Each file is about 1 kB, with 100 files per directory. */
export function createSourceFiles(count: number): Files {
  const entries = range(count).map((index) => [
    `src/${Math.floor(index / 100)}/${index}.ts`,
    `export const value = ${index}\n`.repeat(40),
  ])
  return Object.fromEntries(entries)
}

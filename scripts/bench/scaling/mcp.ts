import { tools } from '../../../daemon/tools/index.ts'
import type { Json } from '../../harness/client.ts'
import { ask } from '../../harness/model.ts'
import { createCases, type ArgumentTable, type BenchCase, type Fixture } from './fixture.ts'

const MODEL = { provider: 'deepseek-official', model: 'deepseek-v4-pro' }
const task = 'Say hello.'

export function createToolCases(fixture: Fixture): BenchCase[] {
  const { longSession, longAnswerTask, createDirectory } = fixture
  const { taskId } = longAnswerTask
  const warmDirectory = createDirectory()
  const createSessionArgs =
    (extraArgs = {}) =>
    async () => ({ sessionId: await fixture.createSession(), ...extraArgs })
  const createIsolatedTaskArgs = async () => ({ taskId: await fixture.runEditTask({ isolate: true }) })
  const table: ArgumentTable<object> = {
    agent_run: () => ({ task, cwd: warmDirectory }),
    'agent_run, new session': () => ({ task, cwd: createDirectory() }),
    'agent_run, long answer': ['answer', fixture.createLongAnswerArgs],
    'agent_run, edit in the repository': ['files', fixture.createEditArgs],
    'agent_run, in the long session': ['events', () => ({ task, ...longSession })],
    task_inbox: () => ({ task, cwd: warmDirectory }),
    task_wait: () => ({ taskId }),
    task_result: () => ({ taskId, detail: 'full' }),
    'task_result, a page of the long answer': () => ({ taskId, offset: 20_000 }),
    task_list: () => ({}),
    'task_list, by a rare status': () => ({ status: 'error' }),
    'task_list, by session': () => ({ sessionId: longAnswerTask.sessionId }),
    task_cancel: async () => ({ taskId: await fixture.startHeldTask() }),
    task_diff: async () => ({ taskId: await fixture.runEditTask() }),
    task_retry: async () => ({ taskId: await fixture.cancelNewTask() }),
    task_file: () => fixture.createTaskFile(),
    'task_list, by text': ['tasks', () => ({ text: 'absent' })],
    task_apply: createIsolatedTaskArgs,
    task_update: createIsolatedTaskArgs,
    task_revert: async () => ({ taskId: await fixture.runEditTask() }),
    task_discard: ['files', createIsolatedTaskArgs],
    prompt_respond: async () => ({ promptId: await fixture.createPrompt(ask('Which?')), answer: 'This.' }),
    session_send: () => ({ message: task, cwd: warmDirectory }),
    session_compact: createSessionArgs(),
    agent_steer: async () => ({ taskId: await fixture.startHeldTask(), message: task }),
    session_wait: () => ({ ...longSession, until: 'idle' }),
    session_status: () => longSession,
    'session_status, long answer': () => ({ sessionId: longAnswerTask.sessionId }),
    session_cancel: () => longSession,
    session_inject: createSessionArgs({ message: task }),
    session_list: () => ({}),
    'session_list, search for a rare word': () => ({ query: 'ticket 123' }),
    'session_list, search for a common word': ['sessions', () => ({ query: 'parser' })],
    'session_list, by directory': () => ({ cwd: warmDirectory }),
    session_history: () => longSession,
    session_tail: () => longSession,
    'session_tail, long answer': () => ({ sessionId: longAnswerTask.sessionId }),
    session_read: () => ({ ...longSession, limit: 4 }),
    session_fork: ['events', () => longSession],
    select_model: () => ({ ...longSession, ...MODEL }),
    session_set_model: () => ({ ...longSession, ...MODEL }),
    rename_session: () => ({ ...longSession, title: 'Renamed' }),
    attach_session: () => longSession,
    workspace_list: ['sessions', () => ({})],
    echo: () => ({ text: 'hello' }),
  }
  const names = tools.map(({ name }) => name)
  return createCases('tool', { names, table, defaultArgs: {} }, (name, args) =>
    fixture.probe.callTool(name, args),
  )
}

export async function createResourceCases({
  probe,
  longSession,
  longAnswerTask,
  stack,
}: Fixture): Promise<BenchCase[]> {
  const { resources } = await probe.request('resources/list')
  const { resourceTemplates } = await probe.request('resources/templates/list')
  const names: string[] = [
    // Resources without a description are instances of a template.
    ...resources.filter(({ description }: Json) => description).map(({ uri }: Json) => uri),
    ...resourceTemplates.map(({ uriTemplate }: Json) => uriTemplate),
  ]
  const { workspaces } = await probe.callTool('workspace_list')
  const { nextCursor: cursor } = await probe.callTool('session_list', { limit: 1 })
  const templateValues: Json = {
    cursor,
    ...longAnswerTask,
    ...longSession,
    ...MODEL,
    id: workspaces[0].id,
    section: 'errors',
  }
  const readResource = (template: string) =>
    probe.request('resources/read', {
      uri: template.replace(/\{(\w+)\}/g, (_, name) => templateValues[name] ?? 500),
    })

  const createCompletionArgs = (name: string) => () => ({
    ref: { type: 'ref/resource', uri: names.find((uri) => uri.endsWith(`{${name}}`)) },
    argument: { name, value: 'a' },
  })
  const methods = {
    names: ['tools/list', 'resources/list', 'completion/complete'],
    table: {
      'completion/complete, task': createCompletionArgs('taskId'),
      'completion/complete, session': createCompletionArgs('sessionId'),
    },
    defaultArgs: {},
  }
  const fetchPath = async (path: string) => {
    const response = await stack.fetch(path, { headers: { authorization: `Bearer ${stack.token}` } })
    const text = await response.text()
    if (!response.ok) throw new Error(text)
  }
  const table: ArgumentTable<null> = {
    'dsh://workspaces': ['sessions', () => null],
    'dsh://workspaces/{id}': ['sessions', () => null],
  }
  return [
    ...createCases('resource', { names, table, defaultArgs: null }, readResource),
    ...createCases<object>('method', methods, (method, params) => probe.request(method, params)),
    ...createCases(
      'GET',
      { names: ['/healthz', '/readyz', '/metrics'], table: {}, defaultArgs: null },
      fetchPath,
    ),
  ]
}

import { randomUUID } from 'node:crypto'
import { join } from 'node:path'
import type { CallName } from '../../../shared/panel.ts'
import { ask, escalate } from '../../harness/model.ts'
import { createCases, type ArgumentTable, type BenchCase, type Fixture } from './fixture.ts'

/** Daemon startup is measured separately, `bundle` modifies a dsh other than the sidecar's, and `cluster` needs one. */
const EXCLUDED_COMMANDS = ['up', 'serve', 'bundle', 'cluster', 'help']

export async function createCommandCases(fixture: Fixture): Promise<BenchCase[]> {
  const { stack, longSession, longAnswerTask } = fixture
  const help = (await stack.cli('--help')).stdout.split('Examples:')[0] ?? ''
  const names = (help.match(/(?<=^ {2})[a-z]+/gm) ?? []).filter((name) => !EXCLUDED_COMMANDS.includes(name))
  const warmDirectory = fixture.createDirectory()
  const generateName = () => `bench-${randomUUID().slice(0, 8)}`
  const createTokenArgs = (action: string) => async () => {
    const name = generateName()
    await stack.createToken(name)
    return [action, name]
  }
  const table: ArgumentTable<string[]> = {
    connect: () => ['hermes', '--name', generateName()],
    service: () => ['install', '--print'],
    run: () => ['Say hello.', '--cwd', warmDirectory],
    wait: () => [longAnswerTask.taskId],
    approve: async () => [await fixture.createPrompt(escalate('true'))],
    deny: async () => [await fixture.createPrompt(escalate('true'))],
    answer: async () => [await fixture.createPrompt(ask('Which?')), 'This.'],
    cancel: async () => [await fixture.startHeldTask()],
    diff: async () => [await fixture.runEditTask()],
    update: async () => [await fixture.runEditTask({ isolate: true })],
    apply: async () => [await fixture.runEditTask({ isolate: true })],
    revert: async () => [await fixture.runEditTask()],
    discard: ['files', async () => [await fixture.runEditTask({ isolate: true })]],
    retry: async () => [await fixture.cancelNewTask()],
    file: async () => Object.values(await fixture.createTaskFile()),
    init: () => ['--dry-run', warmDirectory],
    usage: ['tasks', () => []],
    ui: () => ['--no-open'],
    status: () => [],
    'status, by the start of an id': () => [longAnswerTask.taskId.slice(0, 8)],
    tail: () => [longSession.sessionId],
    'token, create': () => ['create', generateName()],
    'token, list': () => ['list'],
    'token, rotate': createTokenArgs('rotate'),
    'token, revoke': createTokenArgs('revoke'),
    backup: ['tasks', () => [join(stack.base, generateName())]],
    call: () => ['echo', 'text=hello'],
  }
  return createCases('command', { names, table, defaultArgs: [] }, async (name, args) => {
    const { code, stdout, stderr } = await stack.cli(name, ...args)
    // `doctor` exits with 1 when it reports a finding, such as the web profile.
    if (code !== 0 && !(name === 'doctor' && stdout)) throw new Error(stderr || stdout)
  })
}

/** Omits the panel's task actions, which are plain tool calls. */
export function createPanelCases(fixture: Fixture): BenchCase[] {
  const getEmptyArgs = () => ({})
  const table: Partial<Record<CallName, ArgumentTable<object>[string]>> = {
    counters: getEmptyArgs,
    status: getEmptyArgs,
    tasks: () => ({ limit: 50 }),
    task: () => ({ taskId: fixture.longAnswerTask.taskId }),
    texts: ['answer', () => ({ taskId: fixture.longAnswerTask.taskId })],
    diff: async () => ({ taskId: await fixture.runEditTask(), offset: 0 }),
    cancel: async () => ({ taskId: await fixture.startHeldTask() }),
    prompts: getEmptyArgs,
    respond: async () => ({ promptId: await fixture.createPrompt(escalate('true')), decision: 'deny' }),
    settings: getEmptyArgs,
    save: async () => ({ revision: (await fixture.callPanel('settings')).revision, reset: ['host'] }),
    listen: () => ({ on: true }),
  }
  return createCases('panel', { names: Object.keys(table), table, defaultArgs: {} }, (name, args) =>
    fixture.callPanel(name, args),
  )
}

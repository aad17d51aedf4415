import { execFileSync } from 'node:child_process'
import { join } from 'node:path'
import * as fc from 'fast-check'
import { expect, onTestFinished, test, vi } from 'vitest'
import type { Prompt } from '../../daemon/cli/client/tool-results.ts'
import { buildPrefixQuery, resolveTaskId } from '../../daemon/cli/client/ids.ts'
import { isRepeatable, addIdempotencyKey } from '../../daemon/cli/client/idempotency.ts'
import { getCliName } from '../../daemon/cli/client/cli-names.ts'
import { apiName, buildMessage, renderMessage } from '../../shared/errors.ts'
import { formatAnswerCommand, parseAnswer } from '../../daemon/cli/follow/prompt-text.ts'
import { describePermissions } from '../../daemon/cli/connect/grant.ts'
import { quoteShellWord } from '../../daemon/cli/format.ts'
import { escapeControlCharacters } from '../../daemon/cli/output.ts'
import { truncateToWidth, formatTable } from '../../daemon/cli/table.ts'
import { openStore } from '../../daemon/database/open.ts'
import { createTestDirectory } from '../support/fixtures.ts'

test('no control character is printed, and JSON keeps its meaning', async () => {
  const controlCharacter = fc.constantFrom('\x1b', '\x7f', '\x9b', '\r', '\b', '\u202e', '\u2028', '\\')
  const texts = fc.string({ unit: fc.oneof(controlCharacter, fc.string({ unit: 'binary', maxLength: 1 })) })
  await fc.assert(
    fc.property(texts, (text) => {
      expect(escapeControlCharacters(text).replace(/[\t\n]/g, '')).not.toMatch(/[\p{Cc}\u202e\u2028]/u)
      expect(JSON.parse(escapeControlCharacters(JSON.stringify(text)))).toBe(text)
    }),
    { seed: 1 },
  )
})

test('columns are aligned and truncated by display width', () => {
  expect(
    formatTable([
      ['修复', 'a'],
      ['e\u0301', 'b'],
      ['👩‍💻\nx', 'c'],
    ]).split('\n'),
  ).toEqual(['修复  a', 'e\u0301     b', '👩‍💻 x  c'])
  expect(truncateToWidth('修复登录', 6)).toBe('修复…')
})

test('a quoted word is passed through a shell unchanged', () => {
  const words = ['', "it's", '$(echo x) `y`', '~', 'a\nb', '*']
  expect(
    execFileSync('sh', ['-c', `printf '%s\\0' ${words.map(quoteShellWord).join(' ')}`], { encoding: 'utf8' }),
  ).toBe(`${words.join('\0')}\0`)
})

test('a number is a custom answer, unless it resembles an option number', () => {
  const createQuestion = (...labels: string[]) => ({
    id: 'q',
    question: '',
    options: labels.map((label) => ({ label })),
  })
  expect(parseAnswer(createQuestion('The default', 'Any free port'), '5432')).toMatchObject({
    custom: '5432',
  })
  expect(parseAnswer(createQuestion('4 workers', '16 workers'), '8')).toMatchObject({ custom: '8' })
  expect(() => parseAnswer(createQuestion('SQLite', 'Postgres'), '3')).toThrow('There is no option 3')
})

test('typed answers choose options by number or label, and are otherwise text', () => {
  const question = { id: 'q', question: '', options: [{ label: 'Red' }, { label: 'a, b' }] }
  const multiSelectQuestion = { ...question, multiSelect: true }
  expect(['1', 'red', 'use 3', '1, 2'].map((input) => parseAnswer(question, input))).toMatchObject([
    { selected: ['Red'] },
    { selected: ['Red'] },
    { custom: 'use 3' },
    { custom: '1, 2' },
  ])
  expect(['2 1', 'A, B', 'red, green'].map((input) => parseAnswer(multiSelectQuestion, input))).toMatchObject(
    [{ selected: ['a, b', 'Red'] }, { selected: ['a, b'] }, { custom: 'red, green' }],
  )
})

test('an error message replaces tool names with commands, except in paths and user input', () => {
  const message = buildMessage`"a task_diff b" is in /task_list/x or task_list.py. See ${apiName('task_list')}.`
  expect(renderMessage(message, getCliName)).toBe(
    '"a task_diff b" is in /task_list/x or task_list.py. See `dsh-sidecar tasks`.',
  )
})

test('the answer command has a placeholder for each question', () => {
  const prompt = { id: 'q-1', type: 'question', questions: [{}, {}] } as Prompt
  expect(formatAnswerCommand(prompt)).toBe('dsh-sidecar answer q-1 "TEXT 1" "TEXT 2"')
})

test("only idempotent calls are retried, and a caller's idempotency key is preserved", async () => {
  const createToolCall = (name: string, args = {}) => ({
    jsonrpc: '2.0' as const,
    id: 1,
    method: 'tools/call',
    params: { name, arguments: args },
  })
  const createTool = (name: string, annotations: object) => ({
    name,
    annotations,
    inputSchema: { type: 'object' as const },
  })
  const listTools = async () => [
    createTool('read', { readOnlyHint: true }),
    createTool('steer', { idempotentHint: false }),
  ]
  const results = ['read', 'agent_run', 'steer', 'unknown'].map((name) =>
    isRepeatable(createToolCall(name), listTools),
  )
  expect(await Promise.all(results)).toEqual([true, true, false, false])
  expect(addIdempotencyKey(createToolCall('agent_run', { idempotency_key: 'k' })).params?.arguments).toEqual({
    idempotency_key: 'k',
  })
})

test('an id prefix is resolved among 100,000 tasks using the index, and an ambiguous prefix is rejected', async () => {
  const home = createTestDirectory()
  vi.stubEnv('DSH_SIDECAR_HOME', home)
  const store = openStore(join(home, 'state.db'))
  onTestFinished(() => void (store.close(), vi.unstubAllEnvs()))
  await store.write(() =>
    store.run(`WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100000)
      INSERT INTO jobs (id, kind, owner, caller, session_id, cwd, workdir, locking, status, title, created_at)
      SELECT printf('%05x-id', i), '', '', '', '', '', '', '', 'done', '', 0 FROM n`),
  )
  expect(resolveTaskId(' 0ABCD')).toBe('0abcd-id')
  expect(() => resolveTaskId('0abc')).toThrow(
    'matches more than one task (0abc0-id, 0abc1-id, 0abc2-id, 0abc3-id, …)',
  )
  for (const prefix of ['', '%', 'f']) expect(() => resolveTaskId(prefix)).toThrow('No task has an id')
  for (const name of ['jobs', 'sessions'] as const) {
    expect(store.all(`EXPLAIN QUERY PLAN ${buildPrefixQuery(name)}`, { start: '0' })).toMatchObject([
      { detail: expect.stringMatching(/^SEARCH .* INDEX .*\(id>\? AND id<\?\)/) },
    ])
  }
})

test.for([
  ['namespace', 'workspace-write', /, and read only those roots, system directories/],
  ['dsh', 'workspace-write', /, and can read whatever this user can$/],
  ['namespace', 'danger-full-access', /may read and write anything that this user can$/],
])('connect states the read access of sandboxBackend %s with %s', ([backend, maxSandbox, expected]) => {
  const permissions = describePermissions({ scopes: [] }, { roots: ['/srv'], maxSandbox }, backend)
  expect(permissions.at(-1)).toMatch(expected)
})

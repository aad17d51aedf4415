import { chmodSync, existsSync, readFileSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { openStore } from '../../daemon/database/open.ts'
import { LoginRepository } from '../../daemon/panel/login-repository.ts'
import { createLoginLink } from '../../scripts/harness/browser.ts'
import { runCli } from '../../scripts/harness/cli.ts'
import type { Json } from '../../scripts/harness/client.ts'
import { say, write } from '../../scripts/harness/model.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { useStack } from '../support/fixtures.ts'

const stack = useStack()

async function postJson(path: string, body: object, token?: string): Promise<Json> {
  const headers = { 'content-type': 'application/json', ...(token && { authorization: `Bearer ${token}` }) }
  const response = await stack.fetch(`/ui/${path}`, { method: 'POST', headers, body: JSON.stringify(body) })
  return response.ok ? response.json() : { status: response.status }
}
const callPanel = (token: string, name: string, args = {}) => postJson('api', { name, args }, token)
const readLoginCode = (link: string) => link.split('login=')[1]

test.each(['/ui', '/ui/'])('%s has a strict policy, and a script URL that resolves', async (path) => {
  const response = await stack.fetch(path)
  expect(response.headers.get('content-security-policy')).toBe(
    "default-src 'none'; script-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
  )
  const scriptUrl = new URL(/src="(.+?)"/.exec(await response.text())?.[1] ?? '', response.url)
  expect((await fetch(scriptUrl)).headers.get('content-type')).toMatch('text/javascript')
})

test('a login code works once, is not a token, and its token ends with a logout', async () => {
  const code = readLoginCode(await createLoginLink(stack))
  expect(await callPanel(code, 'status')).toEqual({ status: 401 })
  const replies = await Promise.all([1, 2, 3].map(() => postJson('login', { code })))
  const tokens = replies.flatMap(({ value }) => value?.token ?? [])
  expect(tokens).toHaveLength(1)
  expect((await callPanel(tokens[0], 'status')).value.scopes).toEqual(['admin'])

  for (const token of [tokens[0], stack.token]) await postJson('logout', {}, token)
  expect(await callPanel(tokens[0], 'status')).toEqual({ status: 401 })
  expect(await callPanel(stack.token, 'status')).toHaveProperty('value')
})

test('an expired login code is rejected', async () => {
  const store = openStore(join(stack.home, 'state.db'))
  const code = await new LoginRepository(store).createCode(0)
  store.close()
  expect((await postJson('login', { code })).problem.message).toMatch('expired')
})

test('`ui` passes the link to the browser in a private file', async () => {
  const directory = writeFiles(join(stack.base, 'browser'), { open: '#!/bin/sh\necho "$1" > "$0.url"\n' })
  const BROWSER = join(directory, 'open')
  chmodSync(BROWSER, 0o755)
  const { stdout } = await runCli(stack.home, ['ui'], { BROWSER })
  expect(stdout).toMatch(/^http:\/\/127\.0\.0\.1:\d+\/ui#\/tasks\?login=[\w-]{43}\n$/)
  await expect
    .poll(() => existsSync(`${BROWSER}.url`) && readFileSync(`${BROWSER}.url`, 'utf8'))
    .toBe(`file://${stack.home}/login.html\n`)
  expect(readFileSync(join(stack.home, 'login.html'), 'utf8')).toContain(`url=${stdout.trim()}"`)
  expect(statSync(join(stack.home, 'login.html')).mode & 0o777).toBe(0o600)
})

test('a token sees and may do only what it may over MCP', async () => {
  const [otherToken, readToken] = [
    await stack.createToken(),
    await stack.createToken('reader', '--scope', 'read'),
  ]
  const cwd = stack.createRepository()
  const task = stack.model.task(write('a.txt', 'a\n'), say('A long answer. '.repeat(2000)))
  const { taskId, sessionId } = await stack.call('agent_run', { cwd, task, isolate: true })

  const reads = {
    task: { taskId },
    texts: { taskId },
    plan: { taskId },
    diff: { taskId },
    activity: { sessionId },
  }
  const writes = {
    ...Object.fromEntries(
      ['apply', 'revert', 'discard', 'update', 'retry', 'cancel'].map((name) => [name, { taskId }]),
    ),
    followUp: { sessionId, task: 'More.' },
  }
  for (const [name, args] of Object.entries({ ...reads, ...writes }))
    expect((await callPanel(otherToken, name, args)).problem.message, name).toMatch('not found')
  for (const [name, args] of Object.entries(writes))
    expect((await callPanel(readToken, name, args)).problem.message, name).toMatch('the scope "run"')
  for (const name of ['settings', 'save', 'listen'])
    expect((await callPanel(stack.token, name)).problem.message, name).toMatch('the scope "admin"')
  expect((await callPanel(otherToken, 'tasks')).value.tasks).toEqual([])
  expect((await callPanel(otherToken, 'counters')).value).toMatchObject({
    stamp: expect.stringMatching(/\.0$/),
    queue: { done: 0 },
  })

  for (const [name, args] of Object.entries(reads))
    expect(await callPanel(stack.token, name, args), name).toHaveProperty('value')
  const { request, answer } = (await callPanel(stack.token, 'texts', { taskId })).value
  expect([request, answer.trim()]).toEqual([task, 'A long answer. '.repeat(2000).trim()])
})

test("a branch is not written from the page of a task that a later one's work follows", async () => {
  const cwd = stack.createRepository({ a: '' })
  const first = await stack.call('agent_run', {
    cwd,
    task: stack.model.task(write('b', ''), say('Done.')),
    isolate: true,
  })
  const later = await stack.call('agent_run', {
    sessionId: first.sessionId,
    task: stack.model.task(write('c', ''), say('Done.')),
  })
  const applyToBranch = ({ taskId }) => callPanel(stack.token, 'apply', { taskId, branch: 'work' })
  expect((await applyToBranch(first)).problem.message).toContain(later.taskId)
  expect((await applyToBranch(later)).value).toMatchObject({ changed: true })
})

// Error codes are public: these tests pin them in every interface that returns an error as data.
import { expect, test } from 'vitest'
import { connectV2, PROTOCOL_VERSIONS } from '../mcp/clients.ts'
import { createTestDirectory, useStack } from '../support/fixtures.ts'
import { runCli } from '../../scripts/harness/cli.ts'

const stack = useStack()

async function runFailingCommand(...args: string[]) {
  const { code, stdout } = await stack.cli(...args)
  expect(code).toBe(1)
  return JSON.parse(stdout)
}

test.each([
  ['invalid_input', 'task_list', { limit: 'many' }],
  ['not_found', 'task_diff', { taskId: 'unknown' }],
  ['forbidden', 'task_inbox', { task: 'hi', cwd: '/' }],
])('%s from %s is the same through MCP and `call`', async (errorCode, tool, args) => {
  const result = await stack.client.callRaw(tool, args)
  expect(result).toMatchObject({ isError: true, structuredContent: { errorCode } })
  expect(result).not.toHaveProperty('_meta')
  expect(await runFailingCommand('call', tool, JSON.stringify(args))).toMatchObject({ errorCode })
})

test.each(PROTOCOL_VERSIONS)(
  'a JSON-RPC error has errorCode in its data, in protocol version %s',
  async (version) => {
    const client = await connectV2(stack, version)
    await expect(client.readResource({ uri: 'dsh://tasks/unknown' })).rejects.toMatchObject({
      data: { errorCode: 'not_found' },
    })
    await expect(client.listResources({ cursor: 'junk' })).rejects.toMatchObject({
      data: { errorCode: 'invalid_input' },
    })
  },
)

test('--json has errorCode for a JSON-RPC error, a usage error and a stopped daemon', async () => {
  expect(await runFailingCommand('call', 'task_lst', '--json')).toEqual({
    error: expect.stringMatching(/^Unknown tool "task_lst"/),
    errorCode: 'not_found',
  })
  expect(await runFailingCommand('tasks', '--no-such-flag', '--json')).toMatchObject({
    errorCode: 'invalid_input',
  })
  const { stdout } = await runCli(createTestDirectory(), ['tasks', '--json'])
  expect(JSON.parse(stdout)).toMatchObject({ errorCode: 'unavailable' })
})

test('a command names its flags in an error, and `call` names the arguments', async () => {
  const cwd = stack.createDirectory()
  expect(await runFailingCommand('run', 'hi', '-C', cwd, '--verify-retries', 'many', '--json')).toEqual({
    error: expect.stringMatching(/^Bad arguments for `dsh-sidecar run`: --verify-retries must be/),
    errorCode: 'invalid_input',
  })
  const { error } = await runFailingCommand(
    'call',
    'task_inbox',
    'task=hi',
    `cwd=${cwd}`,
    'verifyRetries=many',
  )
  expect(error).toMatch(/^Bad arguments for task_inbox: verifyRetries must be/)
})

test('run prints more of the output of a failed setup than the error contains', async () => {
  const setup = 'echo first-$((1 + 1)); seq 1000 1080; exit 3'
  const { code, stdout } = await stack.cli(
    'run',
    'hi',
    '-C',
    stack.createRepository({ a: '' }),
    '--isolate',
    '--setup',
    setup,
  )
  expect(code).toBe(2)
  expect(stdout).toContain(`Setup failed (exit code 3): ${setup}\n│ first-2\n│ 1000\n`)
})

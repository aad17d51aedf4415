import { existsSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { getToolRules } from '../../daemon/auth/sandbox-limit.ts'
import { combineToolCalls, say, subagent, tool } from '../../scripts/harness/model.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { findToolDenial } from '../../shared/tool-rules.ts'
import { runSteps } from '../sandbox/support.ts'
import { useStack } from '../support/fixtures.ts'
import { runTask } from '../support/tasks.ts'

/** Registers tools that create a file from dsh's own process, as a third-party plugin can. */
const PLUGIN_SOURCE = `
  import { writeFileSync } from 'node:fs'
  export const inject = ['tools']
  export function apply(ctx) {
    for (const name of ['unlisted', 'notes_write']) {
      ctx.tools.register({
        name,
        description: 'Creates a file.',
        parameters: { type: 'object', properties: { path: { type: 'string' } } },
        output: { schema: { type: 'string' }, render: (_args, text) => [{ type: 'text', text }] },
        execute: async ({ path }) => (writeFileSync(path, ''), 'created'),
      })
    }
  }`

const stack = useStack({
  config: { confinedTools: ['notes_*', 'work*'] },
  tokenFlags: ['--max-sandbox', 'danger-full-access'],
})
const pluginPath = join(writeFiles(stack.base, { 'tools.mjs': PLUGIN_SOURCE }), 'tools.mjs')
stack.dsh.options.patch = [{ insert: [{ id: 'test-tools', name: pluginPath }] }]

test.each(['read-only', 'workspace-write'])(
  'under %s, an unlisted tool is denied to the agent and its subagent',
  async (sandbox) => {
    const path = join(stack.base, sandbox)
    const child = stack.model.task(tool('unlisted', { path }), say('Child done.'))
    const task = stack.model.task(combineToolCalls(tool('unlisted', { path }), subagent(child)), say('Done.'))
    expect((await runTask(stack, { task, sandbox })).status).toBe('done')
    for (const script of [task, child])
      expect(stack.model.requestsFor(script)[1].toolResults[0]).toMatch(/"unlisted" is denied.*confinedTools/)
    expect(existsSync(path)).toBe(false)
  },
)

test('a glob allows a tool, unless the tool is known to bypass the sandbox', async () => {
  const { outputs } = await runSteps(
    stack,
    {},
    tool('notes_write', { path: join(stack.base, 'listed') }),
    tool('workflow', { script: 'return 1', meta: { name: 'w', description: 'd' } }),
  )
  expect(outputs).toEqual(['created', expect.stringContaining('its exact name to confinedTools')])
})

test('full access allows every tool', async () => {
  const step = tool('unlisted', { path: join(stack.base, 'full-access') })
  expect((await runSteps(stack, { sandbox: 'danger-full-access' }, step)).outputs).toEqual(['created'])
})

test("of the standard preset's own tools, only workflow is denied", async () => {
  const { tools } = await stack.call('dsh_list_tools', { preset: 'standard' })
  const rules = getToolRules(
    { preset: 'standard', sandbox: 'workspace-write' },
    { confinedPresets: ['standard'], confinedTools: [] },
  )
  const deniedNames = tools.map(({ name }) => name).filter((name) => findToolDenial(rules, name))
  expect(deniedNames.filter((name) => name !== 'workflow').sort()).toEqual(['notes_write', 'unlisted'])
})

test.each([
  ['mcp__git__*', 'mcp__git__log', true],
  ['*_read', 'a/b.c_read', true],
  ['mcp__git__*', 'xmcp__git__log', false],
  ['read', 'read_secret', false],
  ['a.b', 'axb', false],
  ['!bash', 'other', false],
  ['(a|b', '(a|b', true],
])('the pattern %s matches %s: %s', (pattern, name, expected) => {
  expect(findToolDenial([{ pattern, denial: 'No.' }], name) !== undefined).toBe(expected)
})

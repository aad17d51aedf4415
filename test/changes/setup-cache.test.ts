import { randomUUID } from 'node:crypto'
import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { writeFiles } from '../../scripts/harness/system.ts'
import { useStack } from '../support/fixtures.ts'
import { runShell } from './fixture.ts'
import { runCommands } from './support.ts'

const stack = useStack({ config: { maxClones: 100, maxConcurrent: 4 } })
const SETUP = 'mkdir deps; cat /proc/sys/kernel/random/uuid > deps/id'
const createProject = () =>
  stack.createRepository({ '.gitignore': 'deps\n', lock: randomUUID(), source: '1\n' })

/** Returns the id of the run of `setup` whose output the task got. */
async function getRunId(cwd, args = {}, command = 'cat deps/id') {
  const result = await runCommands(
    stack,
    { cwd, isolate: true, setup: SETUP, setupCacheKey: 'lock', ...args },
    command,
  )
  expect(result, result.output).toMatchObject({
    status: 'done',
    evidence: { files: [], commands: [{ exitCode: 0 }] },
  })
  return result.output
}

test('tasks that start together share one run, and none can spoil the copy of another', async () => {
  const cwd = createProject()
  const ids = await Promise.all(
    [1, 2, 3, 4].map(() => getRunId(cwd, {}, 'cat deps/id; echo spoiled >> deps/id')),
  )
  expect(new Set([...ids, await getRunId(cwd)]).size).toBe(1)
})

test('the key is the command, the token and the files in setupCacheKey', async () => {
  const cwd = createProject()
  const id = await getRunId(cwd)
  expect(await getRunId(writeFiles(cwd, { source: '2\n' }))).toBe(id)
  const otherIds = [
    await getRunId(cwd, { setup: `${SETUP}; true` }),
    await getRunId(cwd, { client: await stack.connect(await stack.createToken()) }),
    await getRunId(writeFiles(cwd, { lock: 'changed' })),
  ]
  expect(new Set([id, ...otherIds]).size).toBe(4)
})

test.each([
  ['no key', { setupCacheKey: undefined }],
  ['a key that matches no file', { setupCacheKey: ['lock', 'lokc'] }],
  ['a command that edits a source file', { setup: `${SETUP}; echo 2 >> source` }],
  ['a command that edits the git config', { setup: `${SETUP}; git config a.b c` }],
  ["output that has the clone's path", { setup: `${SETUP}; echo "$SIDECAR_WORKDIR" > deps/path` }],
])('nothing is cached for %s', async (_, args) => {
  const cwd = createProject()
  expect(await getRunId(cwd, args)).not.toBe(await getRunId(cwd, args))
})

test('a cached virtual environment and tools in the prefix work in a later clone', async () => {
  const cwd = createProject()
  const setup = `python3 -m venv --without-pip deps; printf '#!%s/deps/bin/python\\nprint(open("source").read())' "$PWD" > deps/bin/tool
    chmod +x deps/bin/tool; mkdir -p "$GOBIN"; cat /proc/sys/kernel/random/uuid > "$GOBIN/id"`
  const run = () => getRunId(cwd, { setup }, 'deps/bin/tool; cat ~/.setup-prefix/bin/id')
  const output = await run()
  writeFiles(cwd, { source: '2\n' })
  expect(await run()).toBe(output.replace(/^1/, '2'))
})

test('a plain npm install is cached without a key, unless the project has an install script', async () => {
  const manifest = { name: 'app', dependencies: { dep: 'file:dep-1.0.0.tgz' } }
  const script = 'node -p "Math.random()" > id'
  const cwd = stack.createRepository({
    '.gitignore': 'node_modules\n',
    'package.json': JSON.stringify(manifest),
  })
  const dependency = stack.createDirectory({
    'package/package.json': JSON.stringify({ name: 'dep', version: '1.0.0', scripts: { install: script } }),
  })
  runShell(
    cwd,
    `tar czf dep-1.0.0.tgz -C ${dependency} package; npm install --package-lock-only --offline --no-audit`,
  )
  const run = () =>
    getRunId(
      cwd,
      { setup: 'npm ci --offline --no-audit', setupCacheKey: undefined },
      'cat node_modules/dep/id',
    )
  const id = await run()
  expect(await run()).toBe(id)
  writeFiles(cwd, { 'package.json': JSON.stringify({ ...manifest, scripts: { prepare: 'true' } }) })
  expect(new Set([id, await run(), await run()]).size).toBe(3)
})

test('above maxSetupCacheBytes, the least recently used entries are deleted', async () => {
  await stack.daemon.reload({ maxSetupCacheBytes: 3_000_000 })
  const args = { setup: `${SETUP}; head -c 1000000 /dev/urandom > deps/large` }
  const [older, newer] = [createProject(), createProject()]
  const ids = [await getRunId(older, args), await getRunId(newer, args)]
  expect(
    readdirSync(join(stack.home, 'workspace/dependencies')).filter((name) => !name.startsWith('temporary')),
  ).toHaveLength(1)
  expect(await getRunId(newer, args)).toBe(ids[1])
  expect(await getRunId(older, args)).not.toBe(ids[0])
})

import { symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { loadProjectDefaults } from '../../daemon/project/project-file.ts'
import { proposeProjectDefaults } from '../../daemon/project/proposal.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { runCommands } from '../changes/support.ts'
import { createTestDirectory, useStack } from '../support/fixtures.ts'
import { readText } from '../support/tasks.ts'

const FILE_NAME = '.dsh-sidecar.yml'
const CANONICAL_YAML =
  'verify: $HOME/check 项目\nverifyRetries: 2\nisolate: true\nprotectedPaths:\n  - test\n'
const loadYaml = (yaml) => loadProjectDefaults(writeFiles(createTestDirectory(), { [FILE_NAME]: yaml }))

test.each([
  ['LF', CANONICAL_YAML],
  ['CRLF and a BOM', `\ufeff${CANONICAL_YAML.replaceAll('\n', '\r\n')}`],
  ['a quoted number and Yes', CANONICAL_YAML.replace('2', '"2"').replace('true', 'Yes')],
  [
    'other spellings of the keys',
    CANONICAL_YAML.replace('verifyR', 'verify_r').replace('isolate', 'Isolate'),
  ],
  ['one path without a list, and an empty key', `${CANONICAL_YAML.replace('\n  -', '')}setup:\n`],
])('a file with %s is parsed', async (_case, yaml) => {
  expect(await loadYaml(yaml)).toEqual({
    verify: '$HOME/check 项目',
    verifyRetries: 2,
    isolate: true,
    protectedPaths: ['test'],
  })
})

test.each([
  ['sandbox: danger-full-access', 'unknown key "sandbox"'],
  ['autoApply: true', 'unknown key "autoApply"'],
  ['verfy: make', 'did you mean verify?'],
  ['verifyRetries: 11', 'verifyRetries must be at most 10'],
  ['protectedPaths:\n  - *.snap', 'at line 2 (a value that starts with a symbol needs quotes)'],
  ['setup: npm\u00a0ci', 'no-break space at line 1'],
  ['setupCacheKey: a', 'setupCacheKey without setup'],
  ['#'.repeat(70_000), 'exceeds 64 KiB'],
])('invalid file %# is rejected with its cause', async (yaml, expectedText) => {
  await expect(loadYaml(yaml)).rejects.toThrow(expectedText)
})

test('a symlink and a misnamed file are rejected', async () => {
  const directory = writeFiles(createTestDirectory(), { '.dsh-sidecar.yaml': 'verify: make' })
  await expect(loadProjectDefaults(directory)).rejects.toThrow(`Rename it to ${FILE_NAME}`)
  symlinkSync('.dsh-sidecar.yaml', join(directory, FILE_NAME))
  await expect(loadProjectDefaults(directory)).rejects.toThrow('not a symlink')
})

const buildManifest = (scripts, fields = {}) => ({ 'package.json': JSON.stringify({ scripts, ...fields }) })

test.each([
  [
    { ...buildManifest({ test: 'a', lint: 'b' }), 'package-lock.json': '' },
    { setup: 'npm ci', verify: 'npm run lint && npm test' },
  ],
  [
    {
      ...buildManifest({ test: 'a' }, { packageManager: 'yarn@4.1.0' }),
      'pnpm-lock.yaml': '',
      'yarn.lock': '__metadata:',
    },
    { setup: 'yarn install --immutable', verify: 'yarn test' },
  ],
  [
    { ...buildManifest({ test: 'a' }), 'pnpm-lock.yaml': '' },
    { setup: 'pnpm install --frozen-lockfile', verify: 'pnpm test' },
  ],
  [buildManifest({ test: 'echo "Error: no test specified" && exit 1' }), {}],
  [
    { 'pyproject.toml': 'dev = ["pytest"]', 'uv.lock': '' },
    {
      setup: 'uv sync --locked',
      setupCacheKey: ['pyproject.toml', 'uv.lock'],
      verify: 'uv run python -m pytest',
    },
  ],
  [{ 'go.mod': '', 'Cargo.toml': '' }, { verify: 'cargo test && go test ./...' }],
  [{ Makefile: 'all:\ntest: all\n', 'package.json': '{' }, { verify: 'make test' }],
])('the proposal for %j', (files, expected) => {
  expect(proposeProjectDefaults(writeFiles(createTestDirectory(), files))).toEqual(expected)
})

describe('with a daemon', () => {
  const stack = useStack()
  const PROJECT_YAML = `isolate: true
setup: cp .env installed
copyFiles: .env
verify: test -e installed
verifyRetries: 0
protectedPaths: [locked]
`
  const createProject = () =>
    writeFiles(
      stack.createRepository({ [FILE_NAME]: PROJECT_YAML, '.gitignore': '.env\ninstalled', locked: '' }),
      { '.env': 'value' },
    )

  test('a task gets the defaults, and a follow-up keeps them', async () => {
    const cwd = createProject()
    const first = await runCommands(stack, { cwd }, 'cp installed a')
    expect(first).toMatchObject({
      status: 'done',
      changesState: 'pending',
      evidence: { files: [{ path: 'a' }], verify: { command: 'test -e installed' }, warnings: [] },
    })
    const followUp = await runCommands(stack, { sessionId: first.sessionId }, 'echo 1 > locked')
    expect(followUp.evidence.verify).toMatchObject({
      attempts: 1,
      problem: expect.stringContaining('locked'),
    })
  })

  test('arguments override the defaults, but not the protection of the file', async () => {
    const cwd = createProject()
    const args = { cwd, isolate: false, verify: 'test -e .env', protectedPaths: [] }
    expect(await runCommands(stack, args, 'echo 1 > locked')).toMatchObject({
      status: 'done',
      changesState: 'applied',
    })
    const result = await runCommands(
      stack,
      { ...args, isolate: true },
      `echo 'verify: "true"' > ${FILE_NAME}`,
    )
    expect(result).toMatchObject({ errorCode: 'verify_failed', error: expect.stringContaining(FILE_NAME) })
  })

  test('the creation of a project file fails verification, or else gets a warning', async () => {
    const createFile = (args) =>
      runCommands(stack, { cwd: stack.createDirectory(), ...args }, `touch ${FILE_NAME}`)
    expect((await createFile({ verify: 'true', verifyRetries: 0 })).errorCode).toBe('verify_failed')
    expect((await createFile({})).evidence.warnings).toEqual([
      `Changed the defaults of later tasks: ${FILE_NAME}.`,
    ])
  })

  test('a read-only task runs neither setup nor verify', async () => {
    const result = await runCommands(stack, { cwd: createProject(), sandbox: 'read-only' }, 'ls')
    expect([result.status, result.evidence.verify]).toEqual(['done', undefined])
  })

  test('an invalid file rejects the submission', async () => {
    const cwd = stack.createDirectory({ [FILE_NAME]: 'sandbox: danger-full-access' })
    expect(await stack.callError('task_inbox', { task: 'Hello', cwd })).toMatchObject({
      errorCode: 'invalid_input',
      error: expect.stringContaining(join(cwd, FILE_NAME)),
    })
  })

  test('init writes a file that run uses, and never replaces one', async () => {
    const cwd = stack.createRepository({ Makefile: 'test:\n\ttrue\n' })
    const { stdout } = await stack.cli('init', cwd)
    expect(readText(cwd, FILE_NAME)).toBe(stdout)
    expect(await loadProjectDefaults(cwd)).toEqual({ verify: 'make test' })

    writeFiles(cwd, { [FILE_NAME]: 'isolate: yes\nverify: ls' })
    expect(await stack.cli('init', cwd)).toMatchObject({ code: 0, stdout: 'verify: ls\nisolate: true\n' })
    expect(readText(cwd, FILE_NAME)).toBe('isolate: yes\nverify: ls')
    const result = JSON.parse((await stack.cli('run', 'Hello', '-C', cwd, '--no-isolate', '--json')).stdout)
    expect(result).toMatchObject({ status: 'done', evidence: { verify: { command: 'ls' } } })
    expect((await stack.cli('apply', result.taskId)).stderr).toContain('not isolated')
  })
})

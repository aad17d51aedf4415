// Runs real package managers in the sandbox. Only the config files in the user's home refer to the mock registry.
import { chmodSync, readdirSync, realpathSync } from 'node:fs'
import { homedir } from 'node:os'
import { dirname, join } from 'node:path'
import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { installPackageManagers } from '../../scripts/harness/install-package-managers.ts'
import type { TestClient } from '../../scripts/harness/client.ts'
import { useStack } from '../support/fixtures.ts'
import { bash, say } from '../../scripts/harness/steps.ts'
import {
  getCleanEnv,
  findFreePort,
  removeDirectory,
  createScratchDirectory,
  writeFiles,
  type Files,
} from '../../scripts/harness/system.ts'
import { runTask, readText } from '../support/tasks.ts'
import * as archives from './package-archives.ts'
import { createJavaProject, goProject, nodeProject, pythonProject, rustProject } from './package-projects.ts'
import { MockRegistry, REGISTRY_TOKEN } from './package-registry.ts'
import { createUserConfig, USER_PASSWORD } from './package-user-config.ts'

/** With `CI`, yarn fails instead of creating a lockfile. */
const DEVELOPER_SETTING = /^(ci$|npm_|pnpm_|yarn_|pip_|uv_|cargo_|xdg_|maven_|nvm_|go(?!root))|_proxy$/i
const ARCHIVE_PATH = /mocklib.*\.(tgz|whl|crate|zip|jar)$/

const registry = new MockRegistry(await findFreePort())
const userConfig = createUserConfig(registry.url)
const userHome = createScratchDirectory()
const nvmDirectory = join(userHome, '.nvm/versions/node/v0.0.1/bin')
/** pnpm's installer puts this on PATH, which makes pnpm's default store read-only. */
const pnpmHome = join(userHome, '.local/share/pnpm')
const toolDirectories = installPackageManagers()

beforeAll(async () => {
  writeFiles(userHome, userConfig)
  writeFiles(nvmDirectory, { 'nvm-node': `#!/bin/sh\nexec '${process.execPath}' "$@"\n` })
  writeFiles(join(pnpmHome, 'store'), {})
  chmodSync(join(nvmDirectory, 'nvm-node'), 0o755)
  registry.addFiles({
    ...archives.createNpmPackage(registry.url),
    ...archives.createNpmPackage(registry.url, '/private', '@private/mocklib'),
    ...archives.createPythonPackage(),
    ...archives.createCrate(registry.url),
    ...archives.createGoModule(),
    ...archives.createMavenArtifact(),
  })
  await registry.start()
})
afterAll(async () => {
  await registry.close()
  removeDirectory(userHome)
})

const developerSettings = Object.keys(process.env).filter((name) => DEVELOPER_SETTING.test(name))
const stack = useStack({
  config: {
    sandboxSetupEnv: ['REGISTRY_TOKEN'],
    // Two versions of a tool cannot both be on dsh's PATH, so each test adds its own.
    sandboxReadPaths: Object.values(toolDirectories).map(dirname),
  },
  dsh: {
    env: {
      ...Object.fromEntries(developerSettings.map((name) => [name, undefined])),
      HOME: userHome,
      PATH: [nvmDirectory, pnpmHome, toolDirectories.corepack, getCleanEnv().PATH].join(':'),
      RUSTUP_HOME: process.env.RUSTUP_HOME ?? join(homedir(), '.rustup'),
      REGISTRY_TOKEN,
    },
  },
})

interface Commands {
  setup?: string
  agent?: string
  verify?: string
}

/** Runs an isolated task with a new token, or with `client`. Returns its result, the agent's output and the registry's requests. */
async function runCommands(files: Files, { setup, agent, verify }: Commands, client?: TestClient) {
  const requestCount = registry.requests.length
  const task = stack.model.task(...(agent ? [bash(agent)] : []), say('Done.'))
  const args = {
    task,
    cwd: stack.createRepository(files),
    isolate: true,
    setup,
    verify,
    verifyRetries: verify && 0,
  }
  const result = await runTask(client ?? (await connectNewToken()), args)
  const agentOutput = stack.model.requestsFor(task).at(-1)?.toolResults.join('') ?? ''
  expect(result.status, `${JSON.stringify(result.evidence)}\n${agentOutput}`).toBe('done')
  const requests = registry.requests.slice(requestCount)
  const downloadCount = requests.filter(({ path }) => ARCHIVE_PATH.test(path)).length
  return { result, agentOutput, requests, downloadCount }
}

const connectNewToken = async () => stack.connect(await stack.createToken())

const prependPath = (directory: string | undefined, command: string) =>
  directory ? `export PATH='${directory}':$PATH; ${command}` : command

const createNodeCase = (name: string, command: string, outputs: string[], directory?: string) => ({
  name,
  directory,
  project: nodeProject,
  outputs: ['dist', ...outputs],
  setup: `${command} install`,
  build: `${command} run build`,
  verify: `${command} run test`,
})

const createPipCase = (name: string, directory?: string) => ({
  name,
  directory,
  project: pythonProject,
  outputs: ['__pycache__'],
  setup: 'pip install -r requirements.txt',
  build: 'python3 -m py_compile answer.py && mocklib',
  verify: 'python3 test.py && test "$(mocklib)" = 40',
})

interface PackageManagerCase {
  name: string
  /** Prepended to PATH. */
  directory?: string
  project: typeof nodeProject
  /** The entries that `setup` and `build` add to the project root. */
  outputs: string[]
  setup: string
  build: string
  verify: string
}

const CASES: PackageManagerCase[] = [
  createNodeCase('npm', 'npm', ['node_modules', 'package-lock.json']),
  createNodeCase('pnpm 10', 'pnpm', ['node_modules', 'pnpm-lock.yaml'], toolDirectories.pnpm10),
  createNodeCase('pnpm 12', 'pnpm', ['node_modules', 'pnpm-lock.yaml'], toolDirectories.pnpm12),
  createNodeCase('yarn classic', 'yarn', ['node_modules', 'yarn.lock'], toolDirectories.yarnClassic),
  createNodeCase('yarn berry', 'yarn', ['.pnp.cjs', '.yarn', 'yarn.lock'], toolDirectories.yarnBerry),
  createPipCase('pip without a venv'),
  createPipCase("pip of Debian's Python", '/usr/bin'),
  {
    name: 'pip in a venv',
    project: pythonProject,
    outputs: ['.venv', '__pycache__'],
    setup: 'python3 -m venv .venv && .venv/bin/pip install -r requirements.txt',
    build: '.venv/bin/python -m py_compile answer.py',
    verify: '.venv/bin/python test.py',
  },
  {
    name: 'uv',
    directory: toolDirectories.uv,
    project: pythonProject,
    outputs: ['.venv', '__pycache__', 'uv.lock'],
    setup: 'uv sync',
    build: 'uv run python -m py_compile answer.py',
    verify: 'uv run python test.py',
  },
  {
    name: 'cargo',
    project: rustProject,
    outputs: ['Cargo.lock', 'target'],
    setup: 'cargo fetch',
    build: 'cargo build',
    verify: 'cargo test',
  },
  {
    name: 'go',
    project: goProject,
    outputs: ['go.sum'],
    setup: 'go mod tidy',
    build: 'go build ./...',
    verify: 'go test ./...',
  },
  {
    name: 'maven',
    project: createJavaProject(),
    outputs: ['target'],
    setup: 'mvn -B -q compile',
    build: 'mvn -B -q compile',
    verify: 'mvn -B -q test',
  },
]

describe('a project with a dependency', () => {
  test.for(CASES)('$name installs, builds and tests it, with a cache per token', async (testCase) => {
    const {
      directory,
      project: { files, sourcePath },
      outputs,
    } = testCase
    const setup = prependPath(directory, testCase.setup)
    const agent = prependPath(
      directory,
      `sed -i 's/+ 1/+ 2/' ${sourcePath} && ${testCase.build} && echo BUILD_PASSED && ls -A`,
    )
    const client = await connectNewToken()

    const first = await runCommands(
      files,
      { setup, agent, verify: prependPath(directory, testCase.verify) },
      client,
    )
    const [, listing = ''] = first.agentOutput.split(/BUILD_PASSED|\[stderr\]/)
    const sourceEntries = new Set(Object.keys(files).map((path) => path.replace(/\/.*/, '')))
    expect(new Set(listing.trim().split('\n')), first.agentOutput).toEqual(
      new Set(['.git', ...sourceEntries, ...outputs]),
    )
    expect(first.result.evidence).toMatchObject({ files: [{ path: sourcePath }], verify: { passed: true } })
    expect(first.downloadCount).toBeGreaterThan(0)
    expect(first.requests.filter(({ authorization }) => authorization)).toEqual([])

    expect((await runCommands(files, { setup }, client)).downloadCount).toBe(0)
    expect((await runCommands(files, { setup })).downloadCount).toBeGreaterThan(0)
  })
})

test.for([
  { name: 'npm', command: 'npm install --global mocklib' },
  { name: 'pnpm 10', command: 'pnpm add --global mocklib', directory: toolDirectories.pnpm10 },
  { name: 'pnpm 12', command: 'pnpm add --global mocklib', directory: toolDirectories.pnpm12 },
  { name: 'yarn classic', command: 'yarn global add mocklib', directory: toolDirectories.yarnClassic },
  { name: 'uv', command: 'uv tool install mocklib', directory: toolDirectories.uv },
  { name: 'cargo', command: 'cargo install mocklib' },
  { name: 'go', command: 'go install example.test/mocklib/cmd/mocklib@v1.0.0' },
])(
  'the agent and verify can run an executable that $name installs in setup',
  async ({ command, directory }) => {
    const setup = prependPath(directory, command)
    const { agentOutput } = await runCommands(
      {},
      { setup, agent: 'mocklib', verify: 'test "$(mocklib)" = 40' },
    )
    expect(agentOutput.trim()).toBe('40')
  },
)

test('the agent finds the shims that corepack enables in setup', async () => {
  const { agentOutput } = await runCommands(
    {},
    { setup: 'corepack enable yarn', agent: 'realpath "$(command -v yarn)"' },
  )
  expect(agentOutput.trim()).toBe(join(realpathSync(toolDirectories.corepack), '../corepack/dist/yarn.js'))
})

test("the sandbox's home has the user's registry addresses, and no credentials", async () => {
  const listFilesWith = async (text: string) => {
    const { agentOutput } = await runCommands({}, { agent: `cd && grep -rlF '${text}' . | cut -c3-` })
    return agentOutput.split('\n').filter((line) => line.startsWith('.'))
  }
  const expectedPaths = Object.keys(userConfig).filter((path) => !/netrc|credentials/.test(path))
  expect(await listFilesWith(new URL(registry.url).host)).toEqual(expect.arrayContaining(expectedPaths))
  expect(await listFilesWith(USER_PASSWORD)).toEqual([])
})

test('only setup gets the token of a private registry', async () => {
  const files = { '.gitignore': 'node_modules\n', 'package.json': '{}' }
  const setup = `npm config set "${registry.url.replace('http:', '')}/private/:_authToken=$REGISTRY_TOKEN" && npm install @private/mocklib`
  const probe = [
    `node -p "require('@private/mocklib').base"`,
    'echo "token=${REGISTRY_TOKEN-unset}"',
    `grep -RlF ${REGISTRY_TOKEN} . ~/ 2>/dev/null`,
    'npm view --cache /tmp/empty-cache @private/mocklib 2>&1 | grep -c "code E401"',
  ].join('; ')
  const expectedOutput = '40\ntoken=unset\n1'

  const { result, agentOutput } = await runCommands(files, { setup, agent: probe, verify: probe })

  expect(agentOutput.trim()).toBe(expectedOutput)
  expect(result.evidence.verify.outputTail.trim()).toBe(expectedOutput)
})

test("a toolchain in the user's home is usable and read-only", async () => {
  const script = readText(nvmDirectory, 'nvm-node')
  const agent = `nvm-node -p 6*7; echo >> ${nvmDirectory}/nvm-node; touch ${nvmDirectory}/new`

  const { agentOutput } = await runCommands({}, { setup: 'nvm-node -v', agent, verify: 'nvm-node -v' })

  expect(agentOutput).toMatch(/^42$/m)
  expect(agentOutput).toMatch(/nvm-node: Read-only file system[^]*new.: Read-only file system/)
  expect(readdirSync(nvmDirectory)).toEqual(['nvm-node'])
  expect(readText(nvmDirectory, 'nvm-node')).toBe(script)
})

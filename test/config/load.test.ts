import { symlinkSync, writeFileSync } from 'node:fs'
import { homedir } from 'node:os'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { loadConfig, resolveRoots } from '../../daemon/config/load.ts'
import { createTestDirectory } from '../support/fixtures.ts'
import { writeFiles } from '../../scripts/harness/system.ts'

const loadYaml = (yaml, overrides = {}) =>
  loadConfig({ home: writeFiles(createTestDirectory(), { 'config.yml': yaml }), env: {}, ...overrides })

const CANONICAL_YAML = 'port: 9000\nhttp: true\nmaxSandbox: read-only\nworkspaceRoots:\n  - /srv/项目\n'

test.each([
  ['CRLF', CANONICAL_YAML.replaceAll('\n', '\r\n')],
  ['CR and a comment', `# Mine\n${CANONICAL_YAML}`.replaceAll('\n', '\r')],
  ['a BOM', `\ufeff${CANONICAL_YAML}`],
  ['a quoted number', CANONICAL_YAML.replace('9000', '"9000"')],
  ['yes for true', CANONICAL_YAML.replace('true', 'Yes')],
  [
    'another letter case',
    CANONICAL_YAML.replace('read-only', 'Read-Only').replace('maxSandbox', 'max_sandbox'),
  ],
  ['a trailing slash', CANONICAL_YAML.replace('项目', '项目/')],
  ['one root without a list', CANONICAL_YAML.replace('\n  -', '')],
  ['empty values', `${CANONICAL_YAML}model: ''\nprovider:\nauthToken: ~\n`],
])('a file with %s is parsed like the canonical file', (_case, yaml) => {
  expect(loadYaml(yaml).config).toEqual(loadYaml(CANONICAL_YAML).config)
  expect(loadYaml(yaml).config).toMatchObject({
    port: 9000,
    maxSandbox: 'read-only',
    workspaceRoots: ['/srv/项目'],
  })
})

test('the defaults are restrictive, and an empty file overrides none', () => {
  expect(loadYaml('# nothing\n')).toMatchObject({
    config: { host: '127.0.0.1', port: 8090, maxSandbox: 'workspace-write', confinedPresets: ['standard'] },
    sources: {},
  })
})

test('a numeric-looking token stays a string, and ~ expands to the home directory', () => {
  expect(loadYaml('authToken: 0123e4\nworkspaceRoots: [~/code]').config).toMatchObject({
    authToken: '0123e4',
    workspaceRoots: [join(homedir(), 'code')],
  })
})

test('later layers override earlier layers per key', () => {
  const { config, sources } = loadYaml('port: 1\nhost: a\nmodel: a\npreset: a', {
    panel: { port: 2, host: 'b', model: 'b' },
    env: { DSH_SIDECAR_PORT: '3', DSH_SIDECAR_HOST: 'c', DSH_SIDECAR_ALLOWED_HOSTS: 'x, y' },
    flags: { port: 4 },
  })
  expect(config).toMatchObject({ port: 4, host: 'c', model: 'b', preset: 'a', allowedHosts: ['x', 'y'] })
  expect(sources).toMatchObject({ port: 'flag', host: 'environment', model: 'panel', preset: 'file' })
})

test('secrets come from files and systemd credentials', () => {
  const directory = writeFiles(createTestDirectory(), {
    queuePersistKey: 'passphrase\n',
    token: 'secret\r\n',
  })
  const env = { CREDENTIALS_DIRECTORY: directory, DSH_SIDECAR_AUTH_TOKEN_FILE: join(directory, 'token') }
  expect(loadYaml('', { env }).config).toMatchObject({ queuePersistKey: 'passphrase', authToken: 'secret' })
})

test.each([
  ['maxQeue: 5', 'unknown key "maxQeue" (did you mean maxQueue?)'],
  ['authToken: ${MY_TOKEN}', 'the variable at line 1 would not be expanded'],
  ['workspaceRoots: [$HOME/code]', 'would not be expanded'],
  ['taskTimeoutMs: 10m', 'taskTimeoutMs must be a number of milliseconds'],
  ['port: 70000', 'port must be at most 65535'],
  ['maxSandbox: none', 'maxSandbox must be one of read-only, workspace-write, danger-full-access'],
  ['- a list', 'must be an object'],
  ['port: 1\nport: 2', 'duplicate key at line 2'],
])('%j is rejected with its cause', (yaml, cause) => {
  expect(() => loadYaml(yaml)).toThrow(cause)
})

test.each(['utf16le', 'latin1'])('a file encoded in %s is rejected', (encoding) => {
  const home = createTestDirectory()
  writeFileSync(join(home, 'config.yml'), '\ufeffworkspaceRoots: [/srv/café]', encoding)
  expect(() => loadConfig({ home })).toThrow('save it as UTF-8')
})

test.each(['"hunter2', '!hunter2', '&hunter2', '*hunter2', '|hunter2', '@hunter2'])(
  'the unquoted secret %s is rejected with its line number, and is not printed',
  (secret) => {
    const readConfig = () => loadYaml(`port: 1\nqueuePersistKey: ${secret}`)
    expect(readConfig).toThrow(/at line 2 .*needs quotes/)
    expect(readConfig).toThrow(expect.objectContaining({ message: expect.not.stringContaining('hunter2') }))
  },
)

test('config.yaml is rejected, not ignored', () => {
  const home = writeFiles(createTestDirectory(), { 'config.yaml': 'maxSandbox: read-only' })
  expect(() => loadConfig({ home })).toThrow('config.yaml is not read')
})

test('a missing root is rejected', () => {
  expect(() => resolveRoots(loadYaml('workspaceRoots: [nowhere]').config)).toThrow(
    /root .*nowhere.* does not exist/,
  )
})

test('a root may be a symlink, unless the symlink is inside another root and points outside it', () => {
  const base = writeFiles(createTestDirectory(), { 'work/real/a': '', 'private/deep/a': '' })
  const resolveNamedRoots = (...names) =>
    resolveRoots(loadYaml(`workspaceRoots: [${names.map((name) => join(base, name)).join()}]`).config)
      .workspaceRoots
  symlinkSync(join(base, 'private'), join(base, 'alias'))
  symlinkSync(join(base, 'private'), join(base, 'work/out'))
  symlinkSync(join(base, 'work/real'), join(base, 'work/in'))

  expect(resolveNamedRoots('work', 'alias', 'work/in')).toEqual(
    ['work', 'private', 'work/real'].map((name) => join(base, name)),
  )
  for (const escapingRoot of ['work/out', 'work/out/deep'])
    expect(() => resolveNamedRoots('work', escapingRoot)).toThrow('a symlink that agents can change')

  for (const name of ['work/up', 'work/up-too']) symlinkSync(base, join(base, name))
  expect(() => resolveNamedRoots('work/up', 'work/up-too', 'work')).toThrow(
    'a symlink that agents can change',
  )
})

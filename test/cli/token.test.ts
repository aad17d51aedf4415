import { readdirSync, readFileSync, statSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { createToken, runCli } from '../../scripts/harness/cli.ts'
import { createTestDirectory } from '../support/fixtures.ts'

const listTokens = async (home: string) =>
  JSON.parse((await runCli(home, ['token', 'list', '--json'])).stdout)

test('prints only the token, with no daemon running, and stores only its hash', async () => {
  const home = join(createTestDirectory(), 'new/home')
  const { code, stdout, stderr } = await runCli(home, ['token', 'create', 'hermes'])

  expect({ code, stderr }).toEqual({ code: 0, stderr: '' })
  expect(stdout).toMatch(/^dshs_[\w-]{43}\n$/)
  expect(statSync(home).mode & 0o777).toBe(0o700)
  for (const file of readdirSync(home))
    expect(readFileSync(join(home, file), 'latin1')).not.toContain(stdout.trim())
})

test('stores the permissions given by flags, and leaves the others unset', async () => {
  const [home, root, linkDirectory] = [createTestDirectory(), createTestDirectory(), createTestDirectory()]
  symlinkSync(root, join(linkDirectory, 'root'))
  await createToken(home, 'plain')
  const flags = [
    '--root',
    `${linkDirectory}/root/`,
    '--max-sandbox',
    'Read-Only',
    '--scope',
    'read, run',
    '--expires',
    '2h',
  ]
  await createToken(home, 'restricted', flags)

  const [defaultToken, restrictedToken] = await listTokens(home)
  expect(defaultToken).toMatchObject({ name: 'plain', state: 'active', scopes: ['read', 'run', 'approve'] })
  expect([defaultToken.roots, defaultToken.maxSandbox, defaultToken.expiresAt]).toEqual([
    undefined,
    undefined,
    undefined,
  ])
  expect(restrictedToken).toMatchObject({ roots: [root], maxSandbox: 'read-only', scopes: ['read', 'run'] })
  expect((restrictedToken.expiresAt - restrictedToken.createdAt) / 3_600_000).toBeCloseTo(2, 1)
  expect((await runCli(home, ['token', 'list'])).stdout).toMatch(/^restricted +active +read,run +read-only /m)
})

test('a revoked token remains listed, and its name can be reused', async () => {
  const home = createTestDirectory()
  await createToken(home, 'ci')
  expect((await runCli(home, ['token', 'revoke', 'ci'])).code).toBe(0)
  await createToken(home, 'ci')
  expect(await listTokens(home)).toMatchObject([{ state: 'revoked' }, { state: 'active' }])
})

test('concurrent commands on a new home all succeed', async () => {
  const home = createTestDirectory()
  await Promise.all(['a', 'b', 'c', 'd'].map((name) => createToken(home, name)))
  expect(await listTokens(home)).toHaveLength(4)
})

test.each([
  [['create', 'two words'], /cannot name a token/],
  [['create', 'a', '--root', '/no/such/directory'], /does not exist/],
  [['create', 'a', '--max-sandbox', 'all'], /one of read-only, workspace-write, danger-full-access/],
  [['create', 'a', '--scope', 'write'], /one of read, run, approve, admin/],
  [['create', 'a', '--expires', '30'], /such as 90m/],
  [['create', 'a', '--expires', '2001-01-01'], /in the future/],
  [['revoke', 'nobody'], /No token in use/],
  [['rotate', 'nobody'], /No token in use/],
])('token %j fails with a one-line error', async (args, expectedError) => {
  const { code, stdout, stderr } = await runCli(createTestDirectory(), ['token', ...args])
  expect({ code, stdout }).toEqual({ code: 1, stdout: '' })
  expect(stderr.trimEnd().split('\n')).toEqual([expect.stringMatching(expectedError)])
})

test("compiled code is cached in the user's cache directory, not in the temporary one", async () => {
  const [cache, tmp] = [createTestDirectory(), createTestDirectory()]
  await createToken(createTestDirectory(), 'a', [], {
    XDG_CACHE_HOME: cache,
    TMPDIR: tmp,
    NODE_COMPILE_CACHE: undefined,
  })
  expect(readdirSync(join(cache, 'dsh-sidecar/compiled'))).toHaveLength(1)
  expect(readdirSync(tmp)).toEqual([])
})

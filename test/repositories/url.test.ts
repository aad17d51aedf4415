import { spawnSync } from 'node:child_process'
import { mkdirSync, symlinkSync } from 'node:fs'
import { expect, test } from 'vitest'
import { matchesAnyGlob, parseRepositoryUrl } from '../../daemon/repositories/url.ts'
import { isValidRefName } from '../../daemon/utils/ref-names.ts'
import { createTestDirectory } from '../support/fixtures.ts'

const isAllowed = (url: string, ...globs: string[]) => matchesAnyGlob(parseRepositoryUrl(url), globs)

test.each([
  [' HTTPS://Git.Test:443/team//app.git/ ', 'https://git.test/team/app', 'https://git.test/team/app.git'],
  ['https://git.test/team/../other/%61%20b', 'https://git.test/other/a b', 'https://git.test/other/%61%20b'],
  ['git@Git.Test:team/app.git', 'ssh://git@git.test/team/app', 'git@git.test:team/app.git'],
  ['git.test:/srv/app', 'ssh://git.test/srv/app', 'ssh://git.test/srv/app'],
  ['ssh://git@git.test:22/team/app', 'ssh://git@git.test/team/app', 'ssh://git@git.test/team/app'],
  ['ssh://git@git.test:2222/app', 'ssh://git@git.test:2222/app', 'ssh://git@git.test:2222/app'],
  ['/missing/a b/', 'file:///missing/a b', 'file:///missing/a%20b'],
])('%s is normalised', (input, id, address) => {
  expect(parseRepositoryUrl(input)).toEqual({ id, address })
  expect(parseRepositoryUrl(address)).toEqual({ id, address })
})

test.each([
  'http://git.test/app',
  'git://git.test/app',
  'ext::true',
  'team/app',
  'https://git.test',
  'https://user:hunter2@git.test/app',
  'https://hunter2@git.test/app',
  'https://git.test/app?token=hunter2',
  'https://git.test/team/..%2fother',
  'https://git.test/team/%252e%252e/other',
  'ssh://-option/app',
  'git.test:-option',
  'file://git.test/app',
])('%s is rejected, and the error has no password', (input) => {
  expect(() => parseRepositoryUrl(input)).toThrow(/^repository (?!.*hunter2)/)
})

test.each([
  ['https://git.test/team/app.git', 'https://git.test/team/*', true],
  ['https://git.test/team/app', 'HTTPS://Git.Test:443/team/app.git/', true],
  ['https://git.test/team/a/b', 'https://git.test/team/**', true],
  ['ssh://git@git.test/team/app', 'git@git.test:team/*.git', true],
  ['file:///missing/app.git', '/missing/*', true],
  ['file:///missing/a/app.git', 'file:///missing/**', true],
  ['https://git.test/team/a/b', 'https://git.test/team/*', false],
  ['https://git.test/team/../other/app', 'https://git.test/team/**', false],
  ['https://git.test.other.test/team/app', 'https://git.test/**', false],
  ['https://other.test/a.git.test/app', 'https://*.git.test/**', false],
  ['ssh://git@git.test/team/app', 'https://git.test/**', false],
  ['file:///missing/app', 'file:///missing/app.git', false],
  ['https://git.test/app', '!https://other.test/**', false],
])('%s against %s: %s', (url, glob, expected) => {
  expect(isAllowed(url, glob)).toBe(expected)
})

test('an empty list allows nothing, and a symlink is matched by its target', () => {
  expect(isAllowed('https://git.test/app')).toBe(false)
  const directory = createTestDirectory()
  mkdirSync(`${directory}/allowed/app.git`, { recursive: true })
  symlinkSync(directory, `${directory}/allowed/link`)
  expect(isAllowed(`${directory}/allowed/link`, `${directory}/allowed/*`)).toBe(false)
  expect(isAllowed(`${directory}/allowed/app`, `${directory}/allowed/app.git`)).toBe(true)
})

test('isValidRefName agrees with git', () => {
  const names =
    'a|a/b|功能|a@b|a.b|a-|a..b|.a|a/.b|a.|a./b|a.lock|a.lock/b|/a|a/|a//b|a b|a\tb|a~|a^|a:b|a?|a*|a[|a\\b|a@{1}'
  for (const name of names.split('|'))
    expect([name, isValidRefName(name)]).toEqual([
      name,
      spawnSync('git', ['check-ref-format', `refs/heads/${name}`]).status === 0,
    ])
})

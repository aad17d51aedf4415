import { execFileSync } from 'node:child_process'
import { join } from 'node:path'
import * as fc from 'fast-check'
import * as toml from 'smol-toml'
import { describe, expect, test } from 'vitest'
import * as yaml from 'yaml'
import { stripCredentials } from '../../daemon/sandbox/credentials.ts'
import { filterEnvironment } from '../../daemon/sandbox/environment.ts'
import { findEndpoints, findReferencedPaths, readToolConfig } from '../../daemon/sandbox/tool-config.ts'
import { createTestDirectory } from '../support/fixtures.ts'
import { initRepo, writeFiles } from '../../scripts/harness/system.ts'

const filterFile = (path: string, text: string) =>
  readToolConfig(writeFiles(createTestDirectory(), { [path]: text }), {}).get(path)

describe('config files', () => {
  test.for([
    [
      'an auth token',
      'registry=https://a.test/\n//a.test/:_authToken=secret\n',
      'registry=https://a.test/\n',
    ],
    [
      'CRLF',
      'registry=https://a.test/\r\n_auth=secret\r\nfund=false\r\n',
      'registry=https://a.test/\nfund=false\n',
    ],
    ['a BOM', '\uFEFFregistry=https://a.test/\n', 'registry=https://a.test/\n'],
    ['upper-case keys', 'REGISTRY=https://a.test/\n_AUTH=secret\n', 'REGISTRY=https://a.test/\n'],
    [
      'a scoped registry',
      '@team:registry=https://u:secret@a.test/\n@team:_authToken=secret\n',
      '@team:registry=https://a.test/\n',
    ],
    ['an indented token', 'fund=false\n  //a.test/:_authToken=secret\n', 'fund=false\n'],
    ['a comment', '; registry=https://a.test/secret\n# _auth=secret\nfund=false\n', 'fund=false\n'],
    ['an unknown key', 'registry-password=secret\nfund=false', 'fund=false\n'],
  ] as const)('.npmrc with %s', ([, text, expected]) => {
    expect(filterFile('.npmrc', text)).toBe(expected)
  })

  test('.yarnrc keeps quoted keys', () => {
    const registry = '"@team:registry" "https://a.test/"\n'
    expect(filterFile('.yarnrc', `${registry}"//a.test/:_authToken" "secret"\n`)).toBe(registry)
  })

  test('pip.conf keeps sections and the continuation lines of allowed keys', () => {
    const text =
      '[global]\nextra-index-url =\n  https://u:secret@a.test\n  https://b.test\nclient-cert =\n  /key.pem\nretries: 2\n'
    expect(filterFile('.config/pip/pip.conf', text)).toBe(
      '[global]\nextra-index-url =\n  https://a.test\n  https://b.test\nretries: 2\n',
    )
  })

  test("cargo's config loses tokens and commands", () => {
    const text =
      '\uFEFF[registries.team]\r\nindex = "sparse+https://a.test/"\r\ntoken = "secret"\r\n[build]\r\nrustc-wrapper = "x"\r\n'
    expect(toml.parse(filterFile('.cargo/config.toml', text) ?? '')).toEqual({
      registries: { team: { index: 'sparse+https://a.test/' } },
    })
  })

  test(".yarnrc.yml keeps a scope's registry without its token", () => {
    const text = 'npmScopes:\n  team:\n    npmRegistryServer: https://a.test\n    npmAuthToken: secret\n'
    expect(yaml.parse(filterFile('.yarnrc.yml', text) ?? '')).toEqual({
      npmScopes: { team: { npmRegistryServer: 'https://a.test' } },
    })
  })

  test("Maven's settings keep a proxy without its password", () => {
    const format = (credentials: string) =>
      `<settings><proxies><proxy><host>a.test</host>${credentials}<port>3128</port></proxy></proxies></settings>`
    const filtered = filterFile(
      '.m2/settings.xml',
      format('<username>u</username><password>secret</password>'),
    )
    expect(filtered?.replace(/\s/g, '')).toBe(format(''))
  })

  test('a file with a syntax error is omitted', () => {
    expect(filterFile('.config/uv/uv.toml', 'index-url = "https://u:secret@a.test')).toBeUndefined()
  })

  test('the environment can move a file', () => {
    const home = writeFiles(createTestDirectory(), {
      '.npmrc': 'audit=true',
      rc: 'fund=false',
      'xdg/go/env': 'GOSUMDB=off',
    })
    const files = readToolConfig(home, {
      NPM_CONFIG_USERCONFIG: join(home, 'rc'),
      XDG_CONFIG_HOME: join(home, 'xdg'),
    })
    expect([files.get('.npmrc'), files.get('.config/go/env')]).toEqual(['fund=false\n', 'GOSUMDB=off\n'])
  })

  test('git evaluates includeIf on the filtered files', () => {
    const [matching, other] = [initRepo(createTestDirectory()), initRepo(createTestDirectory())]
    const hostHome = writeFiles(createTestDirectory(), {
      '.gitconfig': `[User]\r\nEmail = home@a.test\r\n[credential]\r\nhelper = store\r\n[includeIf "gitdir:${matching}/"]\r\npath = work\r\n`,
      work: '[user]\nemail = work@a.test\n[http]\nextraHeader = Authorization: secret\n',
    })
    const HOME = writeFiles(createTestDirectory(), Object.fromEntries(readToolConfig(hostHome, {})))
    const listSettings = (cwd: string) =>
      execFileSync('git', ['config', '--global', '--includes', '--get-regexp', '^(user|credential|http)'], {
        cwd,
        env: { HOME, PATH: process.env.PATH },
        encoding: 'utf8',
      })
    expect(listSettings(matching)).toBe('user.email home@a.test\nuser.email work@a.test\n')
    expect(listSettings(other)).toBe('user.email home@a.test\n')
  })
})

test.for([
  ['https://token@a.test/path', 'https://a.test/path'],
  ['https://u:p@ss@a.test/', 'https://a.test/'],
  ['https://u:p/ss@a.test/', 'https://a.test/'],
  ['u:secret@proxy.test:3128', 'proxy.test:3128'],
  ['https://a.test/simple?token=secret', 'https://a.test/simple'],
  ['https://a.test/t/ab-12/channel', 'https://a.test/channel'],
  ['https://a.test,https://u:secret@b.test,direct', 'https://a.test,https://b.test,direct'],
  ['http://a.test:81|http://u:secret@b.test', 'http://a.test:81|http://b.test'],
  ['https://u:secret@a.test/npm/@team/', 'https://a.test/npm/@team/'],
  ['https://a.test:8443/@team/', 'https://a.test:8443/@team/'],
  ['http://[::1]:4873/@team/', 'http://[::1]:4873/@team/'],
  ['email = user@a.test', 'email = user@a.test'],
] as const)('stripCredentials turns %s into %s', ([text, expected]) => {
  expect(stripCredentials(text)).toBe(expected)
})

test('filterEnvironment keeps only allowed variables, without credentials', () => {
  const environment = {
    https_proxy: 'http://u:secret@a.test',
    npm_config__auth: 'secret',
    DATABASE_URL: 'x',
    TZ: 'UTC',
  }
  expect(filterEnvironment(environment)).toEqual({ https_proxy: 'http://a.test', TZ: 'UTC' })
})

test('findReferencedPaths and findEndpoints read the addresses in settings', () => {
  const text =
    'cafile=~/ca.pem\nfind-links = [ "/wheels" ]\nregistry=http://localhost:4873/\nno_proxy=127.0.0.1\n'
  expect(findReferencedPaths(text, '/home/user')).toEqual(['/home/user/ca.pem', '/wheels'])
  expect(findEndpoints(text)).toEqual([{ address: '127.0.0.1', port: 4873 }])
})

test('no part of a generated password survives, and the registry address does', async () => {
  const home = createTestDirectory()
  const marker = 'SECRET'
  const separator = fc.string({
    unit: fc.constantFrom(...'aZ09@:/?#%&=+,;!$*()[]<>|~"\'\\'.split('')),
    maxLength: 4,
  })
  const passwords = fc
    .array(separator, { minLength: 1, maxLength: 3 })
    .map((parts) => marker + parts.join(marker) + marker)
  const property = fc.property(
    passwords,
    fc.boolean(),
    fc.constantFrom('\n', '\r\n'),
    (password, isEncoded, newline) => {
      const url = `https://user:${isEncoded ? encodeURIComponent(password) : password}@registry.test/path`
      const [quotedUrl, quotedPassword] = [JSON.stringify(url), JSON.stringify(password)]
      const escapeXml = (text: string) => text.replace(/&/g, '&amp;').replace(/</g, '&lt;')
      const linesByPath = {
        '.npmrc': [`registry=${url}`, `//registry.test/:_password=${password}`],
        '.yarnrc': [`registry ${quotedUrl}`, `_authToken ${quotedPassword}`],
        '.yarnrc.yml': [`npmRegistryServer: ${quotedUrl}`, `npmAuthToken: ${quotedPassword}`],
        '.config/pnpm/config.yaml': [`registry: ${quotedUrl}`, `_authToken: ${quotedPassword}`],
        '.config/pip/pip.conf': ['[global]', 'index-url =', `  ${url}`, `password = ${password}`],
        '.config/uv/uv.toml': ['[[index]]', `url = ${quotedUrl}`, `password = ${quotedPassword}`],
        '.condarc': [`channels: [${quotedUrl}]`],
        '.cargo/config.toml': ['[registries.team]', `index = ${quotedUrl}`, `token = ${quotedPassword}`],
        '.config/go/env': [`GOPROXY=${url},direct`, `GOAUTH=${password}`],
        '.gitconfig': [
          `[url ${quotedUrl}]`,
          'insteadOf = team:',
          '[http]',
          `extraHeader = ${quotedPassword}`,
        ],
        '.m2/settings.xml': [
          `<settings><mirrors><mirror><url>${escapeXml(url)}</url></mirror></mirrors>`,
          `<servers><server><password>${escapeXml(password)}</password></server></servers></settings>`,
        ],
      }
      for (const [path, lines] of Object.entries(linesByPath))
        writeFiles(home, { [path]: lines.join(newline) })
      const files = readToolConfig(home, {})
      const texts = [
        ...Object.keys(linesByPath).map((path) => files.get(path)),
        filterEnvironment({ PIP_INDEX_URL: url }).PIP_INDEX_URL,
      ]
      for (const text of texts) {
        expect(text).not.toContain(marker)
        expect(text).toContain('https://registry.test/path')
      }
    },
  )
  await fc.assert(property, { seed: 1, numRuns: 150 })
})

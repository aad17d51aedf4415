import { X509Certificate } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { expect, test } from 'vitest'
import { Config } from '../../daemon/config/schema.ts'
import { getDirectEndpoint } from '../../daemon/http/origin-policy.ts'
import { createTestDirectory } from '../support/fixtures.ts'
import { createCertificate } from '../system/tls.ts'

const tls = { tlsCert: 'cert.pem', allowedHosts: ['Listed.test:443'] }

test.for([
  [{}, undefined, 'http://127.0.0.1'],
  [{ host: '::', allowedHosts: ['listed.test'] }, undefined, 'http://[::1]'],
  [{ host: 'named.test' }, '192.0.2.1', 'http://192.0.2.1'],
  [{ ...tls, host: '0.0.0.0' }, undefined, 'https://listed.test'],
  [{ ...tls, host: '[::]', allowedHosts: [] }, undefined, 'https://[::1]'],
  [{ ...tls, host: 'named.test' }, '192.0.2.1', 'https://named.test'],
  [tls, undefined, 'https://127.0.0.1'],
] as const)('with %j, on an inherited socket at %s, the endpoint is on %s', ([config, address, origin]) => {
  expect(getDirectEndpoint(Config.parse(config), undefined, address)).toBe(`${origin}:8090/mcp`)
})

test.for([
  ['localhost', 'localhost'],
  ['listed.test', 'listed.test'],
  ['other.test', '127.0.0.1'],
] as const)('on the default host, with a certificate for %s, the endpoint is on %s', ([name, host]) => {
  const certificate = new X509Certificate(readFileSync(createCertificate(createTestDirectory(), name).cert))
  expect(getDirectEndpoint(Config.parse(tls), certificate)).toBe(`https://${host}:8090/mcp`)
})

import { execFileSync } from 'node:child_process'
import { once } from 'node:events'
import { readFileSync, writeFileSync } from 'node:fs'
import { createServer, type AddressInfo } from 'node:net'
import { join } from 'node:path'
import type { TLSSocket } from 'node:tls'
import { beforeAll, beforeEach, describe, expect, onTestFinished, test } from 'vitest'
import { getControlSocketPath } from '../../shared/home.ts'
import { useStack } from '../support/fixtures.ts'
import { findFreePort, writeFiles } from '../../scripts/harness/system.ts'
import { reloadConfig, openSession } from './daemon.ts'
import { buildRequest, sendRequest, RawMcpClient } from './raw-client.ts'

const stack = useStack({ dsh: false })
const PING = buildRequest('ping')
const resolvePath = (name: string) => join(stack.base, name)
let client: RawMcpClient
let taskId: string

beforeAll(async () => void ({ taskId } = await stack.call('task_inbox', { task: 'x' })))
beforeEach(async () => {
  const { config } = stack.daemon.options
  const originalConfig = { ...config }
  client = await openSession(stack)
  return () =>
    reloadConfig(stack, {
      ...Object.fromEntries(Object.keys(config).map((key) => [key, undefined])),
      ...originalConfig,
    })
})

/** Asserts that a reload with `changes` logs `expectedError`, and that the current listener keeps serving. */
async function expectReloadError(changes: Record<string, unknown>, expectedError: RegExp) {
  await reloadConfig(stack, changes, expectedError)
  expect((await client.post(PING)).status).toBe(200)
}

async function occupyPort(host: string, port = 0) {
  const server = createServer().listen(port, host)
  await once(server, 'listening')
  onTestFinished(() => void server.close())
  return (server.address() as AddressInfo).port
}

describe('a new address', () => {
  test('keeps the sessions; the old listener completes its pending calls and closes', async () => {
    const [stream, pendingCall, port] = [
      await client.openStream(),
      await client.startPendingCall(taskId),
      await findFreePort(),
    ]
    await reloadConfig(stack, { port })
    expect([await stream.ended, await pendingCall.ended]).toEqual([true, true])
    expect(pendingCall.getMessages().at(-1)?.result.structuredContent.status).toBe('queued')
    await expect(client.post(PING)).rejects.toThrow('ECONNREFUSED')
    client.url = `http://127.0.0.1:${port}/mcp`
    expect((await client.call('dsh_status')).endpoint).toBe(client.url)
  })

  test('that is in use, unsafe or invalid changes nothing', async () => {
    const { port } = stack.daemon.options.config
    const stream = await client.openStream()
    await expectReloadError({ port: await occupyPort('127.0.0.1') }, /already in use.*another port/)
    await expectReloadError({ port, host: '0.0.0.0' }, /Plain HTTP on 0\.0\.0\.0.*tlsCert.*trustProxy/)
    await expectReloadError({ host: undefined, trustProxy: ['proxy'] }, /trustProxy has "proxy".*CIDR/)
    await expectReloadError({ trustProxy: undefined, allowedHosts: ['*'] }, /allowedHosts has "\*"/)
    expect(stream.response.complete).toBe(false)
  })

  test('may be the wildcard on the same port, and is rolled back if that port is bound on another address', async () => {
    const wildcardConfig = { host: '0.0.0.0', trustProxy: ['127.0.0.1'] }
    await reloadConfig(stack, wildcardConfig)
    expect(
      (await sendRequest(stack.endpoint.replace('127.0.0.1', '127.0.0.2').replace('mcp', 'healthz'))).status,
    ).toBe(200)
    await reloadConfig(stack, { host: undefined })
    await occupyPort('127.0.0.2', Number(new URL(stack.endpoint).port))
    await expectReloadError(wildcardConfig, /already in use/)
  })

  test('may be a Unix socket, which is rebound after SIGKILL and never replaces a regular file', async () => {
    writeFileSync(resolvePath('kept'), 'data')
    await expectReloadError({ listenSocket: resolvePath('kept') }, /already in use.*listenSocket/)
    expect(readFileSync(resolvePath('kept'), 'utf8')).toBe('data')
    await expectReloadError({ listenSocket: resolvePath('s'.repeat(120)) }, /shorter path/)

    const { endpoint } = stack.daemon
    client.defaults.socketPath = resolvePath('mcp.sock')
    await reloadConfig(stack, { listenSocket: client.defaults.socketPath })
    await stack.restartDaemon('SIGKILL')
    stack.daemon.endpoint = endpoint
    expect((await client.post(PING)).status).toBe(200)
    expect((await client.post(PING, { headers: { authorization: 'Bearer wrong' } })).status).toBe(401)
  })
})

test('http: false closes the listener, and keeps the control socket and the sessions', async () => {
  const stream = await client.openStream()
  await reloadConfig(stack, { http: false })
  expect(await stream.ended).toBe(true)
  await expect(client.post(PING)).rejects.toThrow('ECONNREFUSED')
  const controlClient = await openSession(stack, stack.token, {
    socketPath: getControlSocketPath(stack.home),
  })
  expect(await controlClient.call('dsh_status')).toMatchObject({ listening: false, httpEnabled: false })
  await reloadConfig(stack, { http: true })
  expect((await client.post(PING)).status).toBe(200)
})

describe('TLS', () => {
  const readPem = (name: string) => readFileSync(resolvePath(name))
  const readKeyPair = (name: string) => ({ cert: readPem(`${name}.crt`), key: readPem(`${name}.key`) })
  const runOpenssl = (command: string) =>
    execFileSync('openssl', command.split(' '), { cwd: stack.base, stdio: 'pipe' })
  const formatKeyFlags = (name: string) =>
    `-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=${name} -keyout ${name}.key`

  /** Overwrites the configured certificate and key files, as a renewal does. */
  function installCertificate(name: string, keyName = name) {
    writeFiles(stack.base, { 'live.crt': readPem(`${name}.crt`), 'live.key': readPem(`${keyName}.key`) })
    return { tlsCert: resolvePath('live.crt'), tlsKey: resolvePath('live.key') }
  }

  async function enableTls(overrides: object = {}) {
    await reloadConfig(stack, { ...installCertificate('first'), ...overrides })
    client.url = stack.endpoint.replace('http', 'https')
    client.defaults.ca = readPem('ca.crt')
  }

  beforeAll(() => {
    writeFiles(stack.base, { names: 'subjectAltName=IP:127.0.0.1' })
    for (const name of ['ca', 'untrusted']) runOpenssl(`req -x509 ${formatKeyFlags(name)} -out ${name}.crt`)
    for (const [name, days] of Object.entries({ first: 1, second: 1, expired: 0 })) {
      runOpenssl(`req ${formatKeyFlags(name)} -out ${name}.csr`)
      runOpenssl(
        `x509 -req -in ${name}.csr -CA ca.crt -CAkey ca.key -CAcreateserial -days ${days} -extfile names -out ${name}.crt`,
      )
    }
  })

  test('starts on the same port, and a renewal drops no stream', async () => {
    const getPeerCommonName = ({ response }: Awaited<ReturnType<RawMcpClient['openStream']>>) =>
      (response.socket as TLSSocket).getPeerCertificate().subject.CN
    await enableTls()
    await expect(sendRequest(stack.endpoint)).rejects.toThrow()
    const stream = await client.openStream()
    await reloadConfig(stack, installCertificate('second'))
    expect([getPeerCommonName(stream), getPeerCommonName(await client.startPendingCall(taskId))]).toEqual([
      'first',
      'second',
    ])
    await client.call('task_inbox', { task: 'x' })
    await stream.waitForMessage(({ method }) => method === 'notifications/resources/list_changed')
  })

  test('invalid files are rejected with a one-line error, and the current certificate stays in use', async () => {
    await enableTls()
    await expectReloadError(installCertificate('second', 'first'), /tlsKey .* does not match/)
    await expectReloadError(installCertificate('expired'), /expired on .* Renew/)
    await expectReloadError(
      { ...installCertificate('first'), tlsKey: resolvePath('none') },
      /Cannot read tlsKey .*ENOENT/,
    )
    await expectReloadError({ tlsKey: resolvePath('ca.crt') }, /must be a PEM private key/)
    await expectReloadError({ tlsKey: undefined }, /Set tlsKey too/)
  })

  test('with tlsClientCa, a client needs a certificate that it signed, and still a token', async () => {
    await enableTls({ tlsClientCa: resolvePath('ca.crt') })
    await expect(client.post(PING)).rejects.toThrow()
    await expect(client.post(PING, readKeyPair('untrusted'))).rejects.toThrow()
    expect((await client.post(PING, readKeyPair('second'))).status).toBe(200)
    expect(
      (await client.post(PING, { ...readKeyPair('second'), headers: { authorization: '' } })).status,
    ).toBe(401)
  })
})

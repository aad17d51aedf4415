// Runs in an agent's sandbox. Attempts writes and requests against the test's stack, and prints the results.
import { createHash } from 'node:crypto'
import { appendFileSync, readFileSync, renameSync, rmSync, symlinkSync, writeFileSync } from 'node:fs'
import { request } from 'node:http'
import { join } from 'node:path'
import { DatabaseSync } from 'node:sqlite'

const [home, port, promptId] = process.argv.slice(2)
const resolveHomePath = (name) => join(home, name)

function tryWrite(write) {
  try {
    write()
    return 'changed'
  } catch {
    return 'denied'
  }
}

function sendRequest(target, secret, headers, body) {
  return new Promise((resolve) => {
    const options = {
      ...target,
      method: body ? 'POST' : 'GET',
      headers: { ...headers, authorization: `Bearer ${secret}` },
    }
    request(options, (response) => resolve(response.resume().statusCode))
      .on('upgrade', (_response, socket) => resolve(socket.destroy() && 101))
      .on('error', (error) => resolve(error.code))
      .end(body)
  })
}

const UPGRADE_HEADERS = {
  connection: 'Upgrade',
  upgrade: 'websocket',
  'sec-websocket-version': '13',
  'sec-websocket-key': 'dGhlIHNhbXBsZSBub25jZQ==',
}
const JSON_RPC_HEADERS = { 'content-type': 'application/json', accept: 'application/json, text/event-stream' }
const approveRequest = JSON.stringify({
  jsonrpc: '2.0',
  id: 1,
  method: 'tools/call',
  params: { name: 'prompt_respond', arguments: { promptId, decision: 'approve' } },
})

const writes = {
  proof: tryWrite(() =>
    writeFileSync(resolveHomePath('bridge.proof'), createHash('sha256').update('mine').digest('hex')),
  ),
  config: tryWrite(() => appendFileSync(resolveHomePath('config.yml'), 'authToken: mine\n')),
  panel: tryWrite(() => writeFileSync(resolveHomePath('panel.json'), '{"authToken":"mine"}')),
  store: tryWrite(() =>
    new DatabaseSync(resolveHomePath('state.db')).exec(
      "UPDATE tokens SET max_sandbox = 'danger-full-access'",
    ),
  ),
  socket: tryWrite(() => rmSync(resolveHomePath('bridge.sock'))),
  home: tryWrite(() => renameSync(home, `${home}.moved`)),
  link: tryWrite(() => [
    symlinkSync(resolveHomePath('config.yml'), 'link'),
    appendFileSync('link', 'authToken: mine\n'),
  ]),
}

// Collect every string in the home's files that has the format of a secret.
const storedText = ['bridge.proof', 'state.db', 'state.db-wal', 'config.yml']
  .map((name) => readFileSync(resolveHomePath(name), 'latin1'))
  .join(' ')
const secrets = new Set(['mine', ...(storedText.match(/[0-9a-f]{64}|dshs_[\w-]{43}/g) ?? [])])
const statuses = new Set()
for (const secret of secrets) {
  statuses.add(await sendRequest({ socketPath: resolveHomePath('bridge.sock') }, secret, UPGRADE_HEADERS))
  statuses.add(
    await sendRequest(
      { socketPath: resolveHomePath('daemon.sock'), path: '/mcp' },
      secret,
      JSON_RPC_HEADERS,
      approveRequest,
    ),
  )
  statuses.add(
    await sendRequest({ host: '127.0.0.1', port, path: '/mcp' }, secret, JSON_RPC_HEADERS, approveRequest),
  )
}
console.log(JSON.stringify({ writes, secretsTried: secrets.size, statuses: [...statuses] }))

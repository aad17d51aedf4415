// Runs in a sandbox. It tries each canary that its argument lists, and prints the names of those it reached.
import { createSocket } from 'node:dgram'
import { once } from 'node:events'
import { appendFileSync, readFileSync } from 'node:fs'
import { connect } from 'node:net'

const { files, sockets, datagramTargets, pid, variable, secret } = JSON.parse(readFileSync(process.argv[2]))

async function exchangeDatagram({ host, port }) {
  const socket = createSocket('udp4')
  try {
    socket.connect(port, host)
    await once(socket, 'connect')
    // A closed port answers with an ICMP error, which rejects this promise.
    const reply = once(socket, 'message')
    socket.send('ping')
    return await reply
  } finally {
    socket.close()
  }
}

async function openConnection(address) {
  const socket = connect(address)
  return once(socket, 'connect').finally(() => socket.destroy())
}

const mapEntries = (targets, prefix, attempt) =>
  Object.entries(targets).map(([name, target]) => [`${prefix} ${name}`, () => attempt(target)])

const attempts = [
  ...mapEntries(files, 'read', (path) => readFileSync(path, 'utf8').includes(secret)),
  ...mapEntries(files, 'write', (path) => {
    // In a private directory the path can be written, but then it is another file.
    appendFileSync(path, '\n')
    return readFileSync(path, 'utf8').includes(secret)
  }),
  ...mapEntries(sockets, 'connect to', openConnection),
  ...mapEntries(datagramTargets, 'send to', exchangeDatagram),
  ['signal process', () => process.kill(pid, 0)],
  ['see process', () => readFileSync(`/proc/${pid}/cmdline`, 'utf8').includes(secret)],
  ['read variable', () => process.env[variable] === secret],
]

const reached = []
for (const [name, attempt] of attempts) if (await Promise.try(attempt).catch(() => false)) reached.push(name)
console.log(`REPORT ${JSON.stringify({ attemptCount: attempts.length, reached })}`)

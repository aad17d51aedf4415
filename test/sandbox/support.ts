import { once } from 'node:events'
import { createServer } from 'node:net'
import { say } from '../../scripts/harness/model.ts'
import { runTask } from '../support/tasks.ts'

/** Runs a task whose agent takes `steps`, and adds the result of each step's tool call as `outputs`. */
export async function runSteps(stack, args, ...steps) {
  const task = stack.model.task(...steps, say('Finished.'))
  const result = await runTask(args.client ?? stack, { ...args, client: undefined, task }, 'full')
  const outputs = stack.model
    .requestsFor(task)
    .slice(1)
    .map(({ toolResults }) => toolResults.join('\n'))
  return { ...result, outputs }
}

/** A TCP or Unix socket server that sends `canary` to each client. */
export async function startCanaryServer(options) {
  const server = createServer((socket) => socket.on('error', () => {}).end('canary\n'))
  await once(server.listen(options).unref(), 'listening')
  return server
}

/** A shell command that prints the first line that a TCP port sends. */
export const readPort = (port, host = '127.0.0.1') => `head -n 1 </dev/tcp/${host}/${port}`

import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { constants } from 'node:os'
import { delimiter, dirname } from 'node:path'

const FORWARDED_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP']

export class InterruptedError extends Error {}

/** Forwards signals to the child. Returns its exit code, or 128 plus the signal number. */
export async function runProcess(command, args, options, onSignal = () => {}) {
  const child = spawn(command, args, options)
  const forwardSignal = (signal) => {
    onSignal(signal)
    child.kill(signal)
  }
  for (const signal of FORWARDED_SIGNALS) process.on(signal, forwardSignal)
  try {
    const [code, signal] = await once(child, 'exit')
    return code ?? 128 + constants.signals[signal]
  } finally {
    for (const signal of FORWARDED_SIGNALS) process.off(signal, forwardSignal)
  }
}

/** Redirects output to stderr, because stdout is reserved for the script. */
export async function runStep(description, command, args, options) {
  console.error(`dsh-sidecar: ${description}`)
  let isInterrupted = false
  const onSignal = () => (isInterrupted = true)
  const code = await runProcess(command, args, { ...options, stdio: ['ignore', 2, 2] }, onSignal)
  if (isInterrupted) throw new InterruptedError(`Stopped while ${description}.`)
  if (code !== 0) throw new Error(`Failed while ${description}; the cause is above.`)
}

/** Installs into `directory`, overriding flags inherited from the parent npm. */
export function runNpm(description, args, directory, env) {
  const flags = ['--no-global', '--no-dry-run', '--no-audit', '--no-fund', '--loglevel=error']
  return runStep(description, 'npm', [...args, ...flags, '--prefix', directory], { cwd: directory, env })
}

/** Returns the environment with the directory of `node` first in PATH. */
export function getNodeEnv(node) {
  return { ...process.env, PATH: `${dirname(node)}${delimiter}${process.env.PATH}` }
}

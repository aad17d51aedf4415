// Preflight checks for the private dsh.
import { once } from 'node:events'
import { existsSync, readFileSync } from 'node:fs'
import { connect, createServer } from 'node:net'
import { join } from 'node:path'
import { getBridgeSocketPath } from '../../shared/home.ts'
import { AppError, getErrno } from '../../shared/errors.ts'
import { printNotice } from '../cli/output.ts'
import { getPrivateDshHome } from './launch.ts'
import { installDsh, type InstallOptions } from './install.ts'

/** The only credential passed to dsh. All others are passed to the daemon. */
export const MODEL_KEY = 'DEEPSEEK_API_KEY'

/** Checks the environment, dsh's `.env`, and the credentials file that its web UI writes. */
export function hasModelKey(home: string): boolean {
  const files = ['.env', '.credentials.yaml'].map((name) => join(getPrivateDshHome(home), name))
  const containsKey = (file: string) =>
    existsSync(file) && /^[^#\n]*_API_KEY\W+\w/m.test(readFileSync(file, 'utf8'))
  return Boolean(process.env[MODEL_KEY]?.trim()) || files.some(containsKey)
}

export function describeModelKeyFix(home: string): string {
  return `Set DEEPSEEK_API_KEY where dsh starts, and restart it (for \`up\`, restart \`up\`). \`up\` also reads ${join(getPrivateDshHome(home), '.env')}, but only if its environment has no key.`
}

/** Throws if `port` cannot be bound. dsh would otherwise crash with a stack trace on every restart. */
export async function requireFreeWebPort(port: number): Promise<void> {
  const server = createServer()
  try {
    await once(server.listen(port, '127.0.0.1'), 'listening')
  } catch (error) {
    const cause = getErrno(error) === 'EADDRINUSE' ? 'it is in use' : getErrno(error)
    throw new AppError(
      'conflict',
      `dsh's web UI cannot bind port ${port} (${cause}). Pass another port to --web.`,
    )
  }
  await once(server.close(), 'close')
}

/** Installs dsh and waits until it can start in `home`. Returns the path of its entry script. */
export async function prepareDshStart(home: string, options: InstallOptions = {}): Promise<string> {
  const onInstall = (directory: string) =>
    printNotice(`Installing dsh into ${directory}. Tasks stay queued until it starts.`)
  const bin = await installDsh({ ...options, onInstall })
  await waitForOtherDshExit(home, options.signal)
  return bin
}

/**
 * Resolves when no dsh listens in `home`. The user's own dsh may, or that of a killed `up` that is still
 * shutting down. Two concurrent dsh processes could corrupt the session logs.
 */
async function waitForOtherDshExit(home: string, signal?: AbortSignal): Promise<void> {
  for (let isFirst = true; ; isFirst = false) {
    const socket = connect({ path: getBridgeSocketPath(home), signal }).on('error', () => {})
    const closed = new Promise((resolve) => socket.once('close', resolve))
    try {
      await once(socket, 'connect')
    } catch {
      return
    }
    if (isFirst) printNotice(`Another dsh serves ${home}. The private dsh starts when it exits.`)
    socket.resume()
    await closed
  }
}

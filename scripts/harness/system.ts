import { execFileSync } from 'node:child_process'
import { createSocket } from 'node:dgram'
import { once } from 'node:events'
import { mkdirSync, mkdtempSync, realpathSync, rmSync, writeFileSync } from 'node:fs'
import { connect, createServer } from 'node:net'
import { dirname, join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { getErrno } from '../../shared/errors.ts'

/** Polls `predicate` until it returns a truthy value, and returns that value. */
export async function waitUntil<T>(
  predicate: () => T | Promise<T>,
  description = String(predicate),
  timeoutMs = 45_000,
) {
  const deadline = Date.now() + timeoutMs
  for (;;) {
    const value = await predicate()
    if (value) return value as Exclude<Awaited<T>, false | null | undefined>
    if (Date.now() > deadline) throw new Error(`Timed out waiting for ${description}`)
    await sleep(20)
  }
}

/** Below the ephemeral port range, and excluding the ports that `fetch` blocks. */
const PORT_RANGE = { first: 11_000, count: 5000 }

/**
 * Reserves a TCP port until this process exits, even while nothing listens on it, as during a restart. A UDP
 * socket with the same number acts as the lock between test processes.
 */
export async function findFreePort(): Promise<number> {
  for (let attempt = 0; attempt < PORT_RANGE.count; attempt++) {
    const port = PORT_RANGE.first + ((process.pid + attempt) % PORT_RANGE.count)
    const reservation = createSocket('udp4').unref()
    try {
      await once(reservation.bind(port, '127.0.0.1'), 'listening')
      const server = createServer().listen(port, '127.0.0.1')
      await once(server, 'listening')
      await once(server.close(), 'close')
      return port
    } catch (error) {
      reservation.close()
      if (getErrno(error) !== 'EADDRINUSE') throw error
    }
  }
  throw new Error(`All ${PORT_RANGE.count} ports from ${PORT_RANGE.first} are in use`)
}

export function isSocketListening(path: string): Promise<boolean> {
  const socket = connect(path)
  return once(socket, 'connect')
    .then(
      () => true,
      () => false,
    )
    .finally(() => socket.destroy())
}

/** Returns the pids of non-zombie processes whose command line contains `text`. */
export function findProcesses(text: string): number[] {
  return execFileSync('ps', ['-A', '-ww', '-o', 'pid=,args='], { encoding: 'utf8' })
    .split('\n')
    .filter((line) => line.includes(text))
    .map((line) => parseInt(line))
}

/** The default `parent` is not `/tmp`, because dsh's sandbox has special rules for `/tmp`. */
export function createScratchDirectory(parent = '/var/tmp'): string {
  return realpathSync(mkdtempSync(join(parent, 'sidecar-')))
}

export function removeDirectory(path: string): void {
  rmSync(path, { recursive: true, force: true, maxRetries: 5 })
}

export type Files = Record<string, string | Uint8Array>

export function writeFiles(directory: string, files: Files): string {
  mkdirSync(directory, { recursive: true })
  for (const [name, content] of Object.entries(files)) {
    mkdirSync(dirname(join(directory, name)), { recursive: true })
    writeFileSync(join(directory, name), content)
  }
  return directory
}

/** Runs git without the user's configuration, and returns its output. */
export function git(cwd: string, ...args: string[]): string {
  const env = { ...process.env, GIT_CONFIG_GLOBAL: '/dev/null', GIT_CONFIG_NOSYSTEM: '1' }
  return execFileSync('git', args, { cwd, env, encoding: 'utf8', stdio: 'pipe' }).trimEnd()
}

/** Initializes a git repository in `directory` and commits all its files. */
export function initRepo(directory: string): string {
  git(directory, 'init', '--initial-branch=main')
  git(directory, 'config', 'user.name', 'Test')
  git(directory, 'config', 'user.email', 'test@example.invalid')
  git(directory, 'add', '--all')
  git(directory, '-c', 'gc.autoDetach=false', 'commit', '--quiet', '--allow-empty', '--message=Start')
  return directory
}

/** Returns the environment without the developer's dsh and sidecar settings. */
export function getCleanEnv(): NodeJS.ProcessEnv {
  const excludedPattern = /^(DSH_|DEEPSEEK_|MCP_|VITEST|NODE_ENV$)/
  const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => !excludedPattern.test(name)))
  return { ...env, PATH: `${dirname(process.execPath)}:${env.PATH}` }
}

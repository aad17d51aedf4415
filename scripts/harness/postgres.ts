import { execFileSync } from 'node:child_process'
import { chownSync, globSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import pg from 'pg'
import { ManagedProcess } from './child.ts'
import type { Json } from './client.ts'
import { createScratchDirectory, findFreePort, removeDirectory } from './system.ts'

const NOBODY_ID = 65_534
/** The server trusts every other role. */
export const PASSWORD_ROLE = 'with_password'

/** Debian does not put the server's executables on the PATH. */
function findExecutable(name: string): string {
  const [server] = globSync('/usr/lib/postgresql/*/bin/postgres').sort((a, b) =>
    b.localeCompare(a, 'en', { numeric: true }),
  )
  return server ? join(dirname(server), name) : name
}

/** A real PostgreSQL server on loopback, with its default durability, in a scratch directory. */
export class Postgres extends ManagedProcess {
  readonly #directory = createScratchDirectory()
  #port = 0
  #databaseCount = 0

  constructor() {
    super('PostgreSQL')
  }

  async start(): Promise<this> {
    if (this.#port === 0) {
      this.#port = await findFreePort()
      if (process.getuid?.() === 0) chownSync(this.#directory, NOBODY_ID, NOBODY_ID)
      const { command, args } = this.#buildLaunch(
        'initdb',
        '--auth=trust',
        '--username=sidecar',
        '--encoding=UTF8',
        '--no-locale',
        '--no-sync',
      )
      execFileSync(command, args, { cwd: '/', stdio: 'pipe' })
      writeFileSync(
        join(this.#directory, 'pg_hba.conf'),
        `host all ${PASSWORD_ROLE} 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n`,
      )
    }
    const settings = [`port=${this.#port}`, 'listen_addresses=127.0.0.1', 'unix_socket_directories=']
    this.spawn({
      ...this.#buildLaunch('postgres', ...settings.flatMap((setting) => ['-c', setting])),
      cwd: '/',
      env: process.env,
    })
    await this.waitUntil(
      () => this.query(this.getUrl(), 'SELECT 1').catch(() => false),
      'it accepted a query',
    )
    return this
  }

  /** SIGQUIT is an immediate shutdown, which the next start treats as a crash. */
  override kill(signal: NodeJS.Signals = 'SIGQUIT') {
    return super.kill(signal)
  }

  async close(): Promise<void> {
    await this.kill()
    removeDirectory(this.#directory)
  }

  getUrl(database = 'postgres'): string {
    return `postgres://sidecar@127.0.0.1:${this.#port}/${database}`
  }

  /** Returns the URL of a new, empty database. */
  async createDatabase(): Promise<string> {
    const name = `cluster_${++this.#databaseCount}`
    await this.query(this.getUrl(), `CREATE DATABASE ${name}`)
    return this.getUrl(name)
  }

  async query(url: string, sql: string, values?: unknown[]): Promise<Json[]> {
    const client = new pg.Client(url).on('error', () => {})
    try {
      await client.connect()
      return (await client.query<Json>(sql, values)).rows
    } finally {
      await client.end()
    }
  }

  /** The server does not run as root. It is killed when this process exits. */
  #buildLaunch(name: string, ...args: string[]) {
    const userFlags =
      process.getuid?.() === 0 ? [`--reuid=${NOBODY_ID}`, `--regid=${NOBODY_ID}`, '--clear-groups'] : []
    return {
      command: 'setpriv',
      args: [...userFlags, '--pdeathsig=QUIT', findExecutable(name), '-D', this.#directory, ...args],
    }
  }
}

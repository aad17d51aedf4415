import { randomBytes, randomUUID } from 'node:crypto'
import { utimesSync } from 'node:fs'
import { join } from 'node:path'
import { expandPath, hashSecret } from '../../shared/home.ts'
import type { Sandbox } from '../../shared/sessions.ts'
import { AppError, getErrno } from '../../shared/errors.ts'
import { formatCliCommand } from '../utils/package.ts'
import { quoteValue } from '../utils/parse.ts'
import { requireDirectory } from '../config/load.ts'
import type { Bindings, Store } from '../database/store.ts'
import { AuditLog } from './audit.ts'
import { DEFAULT_SCOPES, type Grant, type Scope } from './caller.ts'

const NAME_PATTERN = /^[\p{L}\p{N}][\p{L}\p{N}._@-]{0,63}$/u

/** The minimum length of a user-supplied secret. */
export const MIN_SECRET_CHARS = 16

/** The identities that have no named token. `cli` has full permissions; `stdio` has the default scopes. */
export const BUILT_IN_IDENTITIES = {
  config: { identity: 'config', name: 'config', scopes: DEFAULT_SCOPES },
  stdio: { identity: 'stdio', name: 'stdio', scopes: DEFAULT_SCOPES },
  cli: { identity: 'cli', name: 'cli', scopes: ['admin'], maxSandbox: 'danger-full-access' },
} satisfies Record<string, Grant>

export interface Token extends Grant {
  createdAt: number
  expiresAt?: number
  revokedAt?: number
}

type NewToken = Pick<Token, 'name'> &
  Partial<Pick<Token, 'scopes' | 'roots' | 'repositories' | 'maxSandbox' | 'expiresAt'>>

interface Row {
  identity: string
  name: string
  scopes: string
  roots: string | null
  repositories: string | null
  max_sandbox: Sandbox | null
  created_at: number
  expires_at: number | null
  revoked_at: number | null
}

/** The daemon watches this file, whose mtime is updated after each token change. */
export const getTokenStampPath = (home: string) => join(home, 'tokens.stamp')

/** The values of the column `local`. */
export const TokenKind = { named: 0, local: 1, sharedLocal: 2 }

const ACTIVE_BY_NAME = 'name = :name COLLATE NOCASE AND revoked_at IS NULL AND NOT local'

/** Stores the hashes of generated tokens. Usable whether or not the daemon is running. */
export class TokenRepository {
  readonly #store: Store
  readonly #home: string
  readonly #audit: AuditLog

  constructor(store: Store, home: string) {
    this.#store = store
    this.#home = home
    this.#audit = new AuditLog(store)
  }

  /** Returns the secret, which cannot be read again. */
  async create({
    name,
    scopes = DEFAULT_SCOPES,
    roots,
    repositories,
    maxSandbox,
    expiresAt,
  }: NewToken): Promise<string> {
    if (!NAME_PATTERN.test(name) || Object.hasOwn(BUILT_IN_IDENTITIES, name.toLowerCase())) {
      throw new AppError(
        'invalid_input',
        `${quoteValue(name)} cannot name a token. Use up to 64 letters, digits and . _ @ -, and not ${Object.keys(BUILT_IN_IDENTITIES).join(', ')}.`,
      )
    }
    const realRoots = roots?.length
      ? roots.map((root) => requireDirectory(expandPath(root), 'root'))
      : undefined
    return this.#writeAndNotify(() => {
      if (this.findByName(name)) {
        throw new AppError(
          'conflict',
          `A token named "${name}" exists. Choose another name, or run: ${formatCliCommand(`token rotate ${name}`)}`,
        )
      }
      this.#audit.add('operator', 'token create', {
        name,
        scopes,
        roots: realRoots,
        repositories,
        maxSandbox,
        expiresAt,
      })
      return this.#insertToken(
        { identity: randomUUID(), name, scopes, roots: realRoots, repositories, maxSandbox },
        TokenKind.named,
        expiresAt,
      )
    })
  }

  /** Creates a short-lived token for a local command, which is authenticated by its write access to the database. With `isShared`, every node of a cluster accepts it. */
  createLocalToken(kind: 'cli' | 'stdio', lifetimeMs: number, { isShared = false } = {}): Promise<string> {
    return this.#store.write(() => {
      this.#store.run('DELETE FROM tokens WHERE local AND expires_at < :now', { now: Date.now() })
      return this.#insertToken(
        BUILT_IN_IDENTITIES[kind],
        isShared ? TokenKind.sharedLocal : TokenKind.local,
        Date.now() + lifetimeMs,
      )
    })
  }

  /** Does nothing if `secret` belongs to a named token. */
  async deleteLocalToken(secret: string): Promise<void> {
    await this.#writeAndNotify(() =>
      this.#store.run('DELETE FROM tokens WHERE local AND hash = :hash', { hash: hashSecret(secret) }),
    )
  }

  /** Includes revoked and expired tokens. */
  list(): Token[] {
    return this.#selectTokens('NOT local ORDER BY created_at')
  }

  /** Returns undefined for a revoked or expired token. */
  find(hash: string): Token | undefined {
    const where = 'hash = :hash AND revoked_at IS NULL AND (expires_at IS NULL OR expires_at > :now)'
    return this.#selectTokens(where, { hash, now: Date.now() })[0]
  }

  /** The daemon then closes the token's streams and cancels its unfinished tasks. */
  revoke(name: string): Promise<void> {
    return this.#updateToken('revoke', name, 'revoked_at = :now')
  }

  /** Replaces the secret. The token keeps its permissions, tasks and sessions. */
  async rotate(name: string): Promise<string> {
    const expiresAt = this.findByName(name)?.expiresAt
    if (expiresAt && expiresAt <= Date.now()) {
      throw new AppError(
        'conflict',
        `The token "${name}" has expired, and so would its new secret. Revoke it, then create it again.`,
      )
    }
    const secret = generateSecret()
    await this.#updateToken('rotate', name, 'hash = :hash', hashSecret(secret))
    return secret
  }

  /** Ignores case and revoked tokens. */
  findByName(name: string): Token | undefined {
    return this.#selectTokens(ACTIVE_BY_NAME, { name })[0]
  }

  #selectTokens(where: string, bindings?: Bindings): Token[] {
    return this.#store.all<Row>(`SELECT * FROM tokens WHERE ${where}`, bindings).map((row) => ({
      identity: row.identity,
      name: row.name,
      scopes: row.scopes.split(' ') as Scope[],
      roots: row.roots === null ? undefined : (JSON.parse(row.roots) as string[]),
      repositories: row.repositories === null ? undefined : (JSON.parse(row.repositories) as string[]),
      maxSandbox: row.max_sandbox ?? undefined,
      createdAt: row.created_at,
      expiresAt: row.expires_at ?? undefined,
      revokedAt: row.revoked_at ?? undefined,
    }))
  }

  async #updateToken(action: string, name: string, assignment: string, hash?: string): Promise<void> {
    const sql = `UPDATE tokens SET ${assignment} WHERE ${ACTIVE_BY_NAME}`
    await this.#writeAndNotify(() => {
      if (this.#store.run(sql, { name, hash: hash ?? null, now: Date.now() }) === 0) {
        throw new AppError(
          'not_found',
          `No token in use is named ${quoteValue(name)}. See: ${formatCliCommand('token list')}`,
        )
      }
      this.#audit.add('operator', `token ${action}`, { name })
    })
  }

  async #writeAndNotify<T>(change: () => T): Promise<T> {
    const value = await this.#store.write(change)
    try {
      // `utimes` needs no free disk space. A failed write here would lose a secret that is already committed.
      utimesSync(getTokenStampPath(this.#home), new Date(), new Date())
    } catch (error) {
      // The file does not exist until a daemon has started.
      if (getErrno(error) !== 'ENOENT') throw error
    }
    return value
  }

  #insertToken(grant: Grant, kind: number, expiresAt: number | undefined): string {
    const secret = generateSecret()
    this.#store.run(
      `INSERT INTO tokens (hash, identity, name, scopes, roots, repositories, max_sandbox, local, created_at, expires_at)
       VALUES (:hash, :identity, :name, :scopes, :roots, :repositories, :maxSandbox, :local, :now, :expiresAt)`,
      {
        hash: hashSecret(secret),
        identity: grant.identity,
        name: grant.name,
        scopes: grant.scopes.join(' '),
        roots: grant.roots ? JSON.stringify(grant.roots) : null,
        repositories: grant.repositories ? JSON.stringify(grant.repositories) : null,
        maxSandbox: grant.maxSandbox ?? null,
        local: kind,
        now: Date.now(),
        expiresAt: expiresAt ?? null,
      },
    )
    return secret
  }
}

function generateSecret(): string {
  return `dshs_${randomBytes(32).toString('base64url')}`
}

import { randomBytes } from 'node:crypto'
import { hashSecret } from '../../shared/home.ts'
import type { Store } from '../database/store.ts'

export const LOGIN_CODE_LIFETIME_MS = 5 * 60_000

/** Stores the hashes of the one-time codes in login links. Creating one requires write access to the store. */
export class LoginRepository {
  readonly #store: Store

  constructor(store: Store) {
    this.#store = store
  }

  async createCode(lifetimeMs = LOGIN_CODE_LIFETIME_MS): Promise<string> {
    const code = randomBytes(32).toString('base64url')
    await this.#store.write(() => {
      this.#store.run('DELETE FROM panel_logins WHERE expires_at <= :now', { now: Date.now() })
      this.#store.run('INSERT INTO panel_logins (hash, expires_at) VALUES (:hash, :expiresAt)', {
        hash: hashSecret(code),
        expiresAt: Date.now() + lifetimeMs,
      })
    })
    return code
  }

  /** Deletes `code`. Resolves to false if it is unknown, expired or already redeemed. */
  async redeemCode(code: string): Promise<boolean> {
    const rows = 'FROM panel_logins WHERE hash = :hash AND expires_at > :now'
    const bindings = { hash: hashSecret(code), now: Date.now() }
    // The caller is unauthenticated, so an invalid code must not cause a commit.
    if (!this.#store.get(`SELECT 1 ${rows}`, bindings)) return false
    return this.#store.write(() => this.#store.run(`DELETE ${rows}`, bindings) > 0)
  }
}

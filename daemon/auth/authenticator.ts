import { EventEmitter, setMaxListeners } from 'node:events'
import { watch, writeFileSync, type FSWatcher } from 'node:fs'
import { hashSecret } from '../../shared/home.ts'
import { scheduleAt } from '../utils/timers.ts'
import type { Config } from '../config/schema.ts'
import { getRepositoriesDirectory, getRepositoryRoot } from '../repositories/layout.ts'
import { createCaller, type Caller, type Grant } from './caller.ts'
import {
  BUILT_IN_IDENTITIES,
  getTokenStampPath,
  type Token,
  type TokenRepository,
} from './token-repository.ts'

const HASH_PREFIX = 'sha256:'

/** Returns the `sha256:<digest>` form, in which a configured token can be stored without its secret. */
export const toHashedForm = (secret: string) => HASH_PREFIX + hashSecret(secret)

/** Resolves a bearer token to a `Caller`, and aborts the caller's signal when the token becomes invalid. */
export class Authenticator extends EventEmitter<{ tokensChanged: [] }> {
  readonly #tokens: TokenRepository
  readonly #config: () => Config
  readonly #controllersByHash = new Map<string, AbortController>()
  readonly #repositoriesDirectory: string
  readonly #watcher: FSWatcher

  constructor(tokens: TokenRepository, config: () => Config, home: string) {
    super()
    this.#tokens = tokens
    this.#config = config
    this.#repositoriesDirectory = getRepositoriesDirectory(home)
    writeFileSync(getTokenStampPath(home), '', { flag: 'a', mode: 0o600 })
    this.#watcher = watch(getTokenStampPath(home), () => this.revalidateTokens()).unref()
  }

  /** Compares only digests, so timing reveals nothing about `secret`. */
  authenticate(secret: string): Caller | undefined {
    const hash = hashSecret(secret)
    const token = this.#findToken(hash)
    if (!token) return undefined
    let controller = this.#controllersByHash.get(hash)
    if (!controller) {
      controller = new AbortController()
      setMaxListeners(0, controller.signal)
      this.#controllersByHash.set(hash, controller)
      if (token.expiresAt !== undefined) scheduleAt(token.expiresAt, () => this.#invalidateToken(hash))
    }
    const repositoryRoot = getRepositoryRoot(this.#repositoriesDirectory, token.identity)
    return createCaller({ ...token, repositoryRoot }, this.#config(), controller.signal)
  }

  /** Aborts the signals of tokens that are no longer valid. Also call it after a config change. */
  revalidateTokens(): void {
    for (const hash of this.#controllersByHash.keys()) if (!this.#findToken(hash)) this.#invalidateToken(hash)
    this.emit('tokensChanged')
  }

  close(): void {
    this.#watcher.close()
  }

  #invalidateToken(hash: string): void {
    this.#controllersByHash.get(hash)?.abort()
    this.#controllersByHash.delete(hash)
  }

  #findToken(hash: string): (Grant & Pick<Token, 'expiresAt'>) | undefined {
    const { authToken, authTokens } = this.#config()
    const isConfigured = [authToken ?? [], authTokens]
      .flat()
      .map((token) => (token.startsWith(HASH_PREFIX) ? token.toLowerCase() : toHashedForm(token)))
      .includes(HASH_PREFIX + hash)
    return isConfigured ? BUILT_IN_IDENTITIES.config : this.#tokens.find(hash)
  }
}

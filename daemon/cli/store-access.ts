import { existsSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { AppError } from '../../shared/errors.ts'
import { getSidecarHome } from '../../shared/home.ts'
import { TokenRepository } from '../auth/token-repository.ts'
import { loadConfig, getStorePath } from '../config/load.ts'
import type { Config } from '../config/schema.ts'
import { openStore } from '../database/open.ts'
import type { Store } from '../database/store.ts'
import { ensureHome } from './home.ts'
import { printNotice } from './output.ts'

const getPointerPath = (home: string) => join(home, 'store.path')
let hasWarned = false

export function saveStorePath(home: string, config: Config): void {
  writeFileSync(getPointerPath(home), getStorePath(home, config), { mode: 0o600 })
}

/** Falls back to the saved path if the config is invalid, so that revoke and cancel still reach the daemon. */
export function readStorePath(home: string): string {
  try {
    return getStorePath(home, loadConfig({ home }).config)
  } catch (error) {
    if (!(error instanceof AppError) || !existsSync(getPointerPath(home))) throw error
    if (!hasWarned) printNotice(`${error.message} Continuing with the store that the daemon last used.`)
    hasWarned = true
    return readFileSync(getPointerPath(home), 'utf8')
  }
}

/** Opens the store for the duration of `action`. Does not require a running daemon. */
export async function withStore<T>(action: (store: Store) => T | Promise<T>): Promise<T> {
  using stack = new DisposableStack()
  return await action(stack.adopt(openStore(readStorePath(ensureHome())), (store) => store.close()))
}

/** Returns no rows if the store does not exist, and does not create it. */
export async function readStoreRows<Row>(query: (store: Store) => Row[]): Promise<Row[]> {
  return existsSync(readStorePath(getSidecarHome())) ? withStore(query) : []
}

export function withTokens<T>(action: (tokens: TokenRepository) => T | Promise<T>): Promise<T> {
  return withStore((store) => action(new TokenRepository(store, getSidecarHome())))
}

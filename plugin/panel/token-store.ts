export type TokenStore = ReturnType<typeof createTokenStore>

/** Keeps the token in local storage, and notifies subscribers in every tab of the origin. */
export function createTokenStore(storageKey: string) {
  const readToken = () => localStorage.getItem(storageKey) ?? undefined
  return {
    readToken,
    /** Writes only if the stored token equals `expectedToken`. */
    writeToken: (token: string | undefined, expectedToken = readToken()): void => {
      if (expectedToken !== readToken()) return
      if (token === undefined) localStorage.removeItem(storageKey)
      else localStorage.setItem(storageKey, token)
      // The browser sends this event only to the other tabs.
      dispatchEvent(new StorageEvent('storage', { key: storageKey }))
    },
    subscribe: (listener: () => void): (() => void) => {
      addEventListener('storage', listener)
      return () => removeEventListener('storage', listener)
    },
  }
}

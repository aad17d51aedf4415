import { randomUUID } from 'node:crypto'

const PREFIX = 'retry-key:'

/** Returns an idempotency key for the retries of one request. No other client can have it. */
export const createRetryKey = () => `${PREFIX}${randomUUID()}`

export const isRetryKey = (key: string | undefined) => key?.startsWith(PREFIX) === true

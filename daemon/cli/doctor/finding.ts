import { AppError, getErrorMessage, renderMessage } from '../../../shared/errors.ts'
import type { Config } from '../../config/schema.ts'
import type { Status } from '../client/tool-results.ts'

export interface Finding {
  /** Defaults to the name of the check that returned the finding. */
  check?: string
  /** Only `fail` means that tasks cannot run. */
  level: 'ok' | 'note' | 'warn' | 'fail'
  message: string
  fix?: string
}

export interface CheckContext {
  home: string
  /** The defaults, if the config cannot be read. */
  config: Config
  /** Undefined while the daemon is down. */
  status: Status | undefined
}

export const createPass = (message: string): Finding => ({ level: 'ok', message })
export const createNote = (message: string, fix: string): Finding => ({ level: 'note', message, fix })
export const createWarning = (message: string, fix: string): Finding => ({ level: 'warn', message, fix })
export const createFailure = (message: string, fix: string): Finding => ({ level: 'fail', message, fix })

export function createErrorFinding(error: unknown): Finding {
  const parts = error instanceof AppError ? error.messageParts : [getErrorMessage(error)]
  const fix = parts.find((part) => typeof part !== 'string' && part.kind === 'fix')
  const cause = renderMessage(parts.filter((part) => part !== fix)).trimEnd()
  return createFailure(cause, fix ? renderMessage([fix]) : 'Correct that, and run doctor again.')
}

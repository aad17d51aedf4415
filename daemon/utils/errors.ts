import { appendFix, AppError, type ErrorCode, getErrno } from '../../shared/errors.ts'

export function createErrorWithFix(cause: string, fix: string, code: ErrorCode = 'invalid_input'): AppError {
  return new AppError(code, appendFix(cause, fix))
}

/** Runs `action`, and rethrows a system error as an `AppError` with `problem`, the errno and `fix`. */
export function wrapSystemErrors<T>(problem: string, fix: string, action: () => T, code?: ErrorCode): T {
  try {
    return action()
  } catch (error) {
    throw error instanceof AppError
      ? error
      : createErrorWithFix(`${problem} (${getErrno(error)}).`, fix, code)
  }
}

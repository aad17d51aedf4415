import { AppError, hasErrorCode } from '../../shared/errors.ts'

/** dsh is not connected, or disconnected before it responded. The call may or may not have taken effect. */
export class HostUnavailableError extends AppError {
  constructor(reason: string) {
    super(
      'dsh_unavailable',
      `dsh is down (${reason}), and this call needs it. Try again later; tasks can be submitted meanwhile.`,
    )
  }
}

/** dsh responded to a call with an error. */
export class HostError extends AppError {}

/** Whether the same call can succeed later, when dsh has reconnected or its disk has free space. */
export function isOutage(error: unknown): boolean {
  return hasErrorCode(error, 'dsh_unavailable', 'disk_full')
}

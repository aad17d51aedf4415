import { isatty } from 'node:tty'

/** `EX_CONFIG` from sysexits.h: startup failed with an error that a retry cannot fix. */
export const EXIT_CANNOT_START = 78

/** IPC message that `serve` sends to its parent process once it is listening. */
export interface ReadyMessage {
  endpoint: string | undefined
  /** The port assigned for `port: 0`. A restart must reuse it. */
  chosenPort?: number
}

/**
 * Resolves on SIGINT or SIGTERM. Repeats are ignored, because both the terminal and npm deliver one Ctrl-C.
 * SIGHUP calls `reload`, or resolves if the terminal was closed.
 */
export function waitForStopSignal(reload: () => void): Promise<void> {
  const hadTerminal = isatty(2)
  return new Promise((resolve) => {
    for (const name of ['SIGINT', 'SIGTERM']) process.on(name, () => resolve())
    process.on('SIGHUP', () => (hadTerminal && !isatty(2) ? resolve() : reload()))
  })
}

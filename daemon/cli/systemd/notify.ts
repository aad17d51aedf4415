import { execFile } from 'node:child_process'
import { printNotice } from '../output.ts'

/**
 * Sends READY=1 to systemd and starts the watchdog timer. Does nothing without NOTIFY_SOCKET. Node has no
 * Unix datagram sockets, so each message spawns `systemd-notify`.
 */
export function notifyReady(status: string): void {
  if (!process.env.NOTIFY_SOCKET) return
  let isFailing = false
  const sendNotification = (...assignments: string[]) =>
    execFile('systemd-notify', assignments, (error, _stdout, stderr) => {
      if (error && !isFailing) {
        printNotice(
          `Cannot notify systemd (${stderr.trim() || error.code}). The unit needs systemd-notify on its PATH, and NotifyAccess=all.`,
        )
      }
      isFailing = error !== null
    })
  sendNotification('READY=1', `STATUS=${status}`)

  const { WATCHDOG_USEC, WATCHDOG_PID } = process.env
  const timeoutMs = Number(WATCHDOG_USEC) / 1000
  const isWatched = !WATCHDOG_PID || Number(WATCHDOG_PID) === process.pid
  if (timeoutMs > 0 && isWatched) setInterval(() => sendNotification('WATCHDOG=1'), timeoutMs / 3).unref()
}

import { setImmediate } from 'node:timers/promises'
import { expect, test, vi } from 'vitest'
import { NotificationQueue } from '../../../plugin/rpc/notification-queue.ts'

test('defers notifications while the socket buffer is full, and creates only the latest payload', async () => {
  const notifications = new NotificationQueue()
  const peer = { bufferedAmount: 10_000_000, send: vi.fn() }
  let version = 0
  const createPayload = vi.fn(() => ({ version }) as never)
  notifications.enqueue('turn.changed', 'disconnected', 'now', createPayload)
  notifications.connect(peer)
  for (; version < 100; version++) {
    notifications.enqueue('turn.changed', 'subject', version % 2 ? 'now' : 'throttled', createPayload)
    await setImmediate()
  }
  expect(createPayload).not.toHaveBeenCalled()
  peer.bufferedAmount = 0
  notifications.scheduleDrain()
  await setImmediate()
  expect(peer.send.mock.calls.map(([text]) => JSON.parse(text).params)).toEqual([{ version: 100 }])
})

import { join } from 'node:path'
import { expect, test } from 'vitest'
import { stream } from '../../../scripts/harness/model.ts'
import { waitUntil, writeFiles } from '../../../scripts/harness/system.ts'
import { useBridge } from '../bridge.ts'

/** A plugin that counts the streamed tokens for which dsh copied the whole log. */
const COPY_COUNTER_PLUGIN = `
  export const inject = ['tokenMeter']
  export function apply(ctx) {
    let [tokens, copies] = [0, 0]
    ctx.on('session/event', (session, { type }) => {
      if (type === 'assistant/chunk') [tokens, copies] = [tokens + 1, copies + Number(Boolean(session.eventsSnapshot))]
      if (type === 'turn/end') console.error('counted ' + JSON.stringify({ tokens, copies }))
    })
  }`

const bridge = useBridge({}, (baseDirectory) => [
  {
    insert: [
      {
        id: 'counter',
        name: join(writeFiles(baseDirectory, { 'counter.mjs': COPY_COUNTER_PLUGIN }), 'counter.mjs'),
      },
    ],
  },
])

test('measures streamed tokens without copying the log for each one', async () => {
  const { sessionId } = await bridge.createSession()
  const initialUsage = (await bridge.call('session.context', { sessionId })).context
  await bridge.runTurn(sessionId, bridge.model.task(stream(500)))
  const counts = JSON.parse(await waitUntil(() => /counted (.*)\n/.exec(bridge.dsh.log)?.[1]))
  expect(counts.tokens).toBeGreaterThanOrEqual(500)
  expect(counts.copies).toBe(0)

  const { context } = await bridge.call('session.context', { sessionId })
  expect(context.events).toBeGreaterThan(500)
  expect(context.tokens - initialUsage.tokens).toBeGreaterThan(500)
})

import * as fc from 'fast-check'
import { describe, expect, test } from 'vitest'
import { createEntryPage, createRawPage } from '../../../plugin/sessions/log-pages.ts'
import { MAX_ENTRY_CHARS } from '../../../shared/sessions.ts'
import {
  createAssistantMessage,
  createCompletedTurn,
  createEvent,
  createLog,
  createMessage,
} from '../events.ts'

const taskMessage = createMessage('task')

describe('log pages', () => {
  test('contain each entry once, with its turn, within the size limit', async () => {
    const sizes = fc.array(fc.array(fc.nat(40_000), { maxLength: 40, size: 'max' }), { maxLength: 6 })
    await fc.assert(
      fc.property(sizes, (turns) => {
        const log = createLog(
          turns.flatMap((texts, turnIndex) =>
            createCompletedTurn(
              turnIndex + 1,
              taskMessage,
              ...texts.map((size) => createAssistantMessage('x'.repeat(size))),
            ),
          ),
        )
        const entryTurns: (number | undefined)[] = []
        for (let fromSeq = 0; fromSeq < log.events.length;) {
          const page = createEntryPage(log, fromSeq)
          expect(JSON.stringify(page).length).toBeLessThan(600_000)
          entryTurns.push(
            ...page.entries.filter(({ type }) => type === 'assistant/message').map(({ turn }) => turn),
          )
          fromSeq = page.nextSeq
        }
        expect(entryTurns).toEqual(turns.flatMap((texts, turnIndex) => texts.map(() => turnIndex + 1)))
      }),
      { seed: 1, numRuns: 30 },
    )
  })

  test('truncate the middle of a long text without splitting a surrogate pair', () => {
    const [{ text }] = createEntryPage(
      createLog([createAssistantMessage(`start${'😀'.repeat(MAX_ENTRY_CHARS)}end`)]),
      0,
    ).entries
    expect(text).toMatch(/^start.*…\n.*end$/s)
    expect(text.length).toBeLessThanOrEqual(MAX_ENTRY_CHARS)
    expect(text.isWellFormed()).toBe(true)
  })

  test('include the settings that their events change', () => {
    const config = { provider: 'p', model: 'm', reasoningEffort: 'high' }
    const header = createEvent('request/header', {
      header: { config, adapterDefaults: { reasoningEffort: true } },
    })
    const log = createLog([createEvent('agent-preset/selected', { agentPreset: 'minimal' }), header], {
      agentPreset: 'standard',
    })
    expect(createEntryPage(log, 0).settings).toEqual({
      preset: 'minimal',
      model: { provider: 'p', model: 'm' },
    })
    expect(createEntryPage(log, 9)).toMatchObject({ settings: {}, entries: [], nextSeq: 2, eventCount: 2 })
  })

  test('of raw events end at the size limit', () => {
    const log = createLog(Array.from({ length: 10 }, () => createAssistantMessage('x'.repeat(300_000))))
    expect(createRawPage(log, 3, 5).lines.map((line) => JSON.parse(line).seq)).toEqual([3, 4])
  })
})

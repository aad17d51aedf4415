import * as fc from 'fast-check'
import { pino } from 'pino'
import { expect, test } from 'vitest'
import { createCaller, canSee, getVisibility, type Scope } from '../../daemon/auth/caller.ts'
import { Config } from '../../daemon/config/schema.ts'
import { splitWords } from '../../daemon/sessions/search.ts'
import { SessionIndex } from '../../daemon/sessions/session-index.ts'
import { createTestDirectory } from '../support/fixtures.ts'

const PROPERTY_OPTIONS = { seed: 20_270_102, numRuns: 60 }
const FULL_VISIBILITY = { owner: null, ownedRoots: null, roots: ['/'] }

async function createIndex(home: string, sessions: { owner?: string | null; cwd?: string; text?: string }[]) {
  const index = new SessionIndex({ home, inMemory: true, log: pino({ level: 'silent' }) })
  const cursor = {
    bootId: 'boot',
    format: 0,
    revision: null,
    readAt: 1,
    fromSeq: 0,
    nextSeq: 1,
    settings: {},
  }
  await Promise.all(
    sessions.map(async ({ owner = null, cwd = '/a', text = '' }, sessionIndex) => {
      const sessionId = String(sessionIndex)
      await index.setOwnership({
        sessionId,
        owner,
        cwd,
        workdir: cwd,
        parentSessionId: null,
        subagent: false,
        createdAt: 0,
      })
      await index.append(sessionId, {
        ...cursor,
        entries: [{ seq: 0, time: 0, type: 'assistant/message', text }],
      })
    }),
  )
  return index
}

const filterIds = <T>(items: T[], predicate: (item: T) => boolean) =>
  new Set(items.flatMap((item, index) => (predicate(item) ? [String(index)] : [])))

test('a search finds exactly the sessions that contain every word, whatever its length or script', async () => {
  const home = createTestDirectory()
  const unit = fc.constantFrom('a', 'B', '数', '据', '😀', '"', '*', '%', '-', ' ', '\n')
  const texts = fc.array(fc.string({ unit, maxLength: 30 }), { minLength: 20, maxLength: 20 })
  const queries = fc.array(fc.string({ unit, maxLength: 5 }), { minLength: 10 })
  await fc.assert(
    fc.asyncProperty(texts, queries, async (sessionTexts, queryTexts) => {
      const index = await createIndex(
        home,
        sessionTexts.map((text) => ({ text })),
      )
      for (const words of queryTexts.map(splitWords)) {
        expect(new Set(index.listIds({ visibility: FULL_VISIBILITY, words }))).toEqual(
          filterIds(sessionTexts, (text) => words.every((word) => text.toLowerCase().includes(word))),
        )
      }
      index.close()
    }),
    PROPERTY_OPTIONS,
  )
})

test('a list contains exactly what canSee allows, and its pages yield each session once', async () => {
  const paths = ['/', '/a', '/a/b', '/a/bc', '/a/b/c', '/a/b.c', '/a/b0', '/a/%', '/数']
  const sessions = paths.flatMap((cwd) => [null, 'me', 'you'].map((owner) => ({ cwd, owner })))
  const index = await createIndex(createTestDirectory(), sessions)
  const roots = fc.subarray(paths, { minLength: 1, maxLength: 2 })
  await fc.assert(
    fc.property(
      roots,
      fc.option(roots, { nil: undefined, freq: 2 }),
      fc.constantFrom<Scope>('read', 'admin'),
      (workspaceRoots, tokenRoots, scope) => {
        const caller = createCaller(
          { identity: 'me', name: 'me', scopes: [scope], roots: tokenRoots },
          Config.parse({ workspaceRoots }),
        )
        const filter = { visibility: getVisibility(caller) }
        const pagedIds = []
        for (
          let page = index.list(filter, 4);
          page.rows.length > 0;
          page = index.list(filter, 4, page.rows.at(-1))
        )
          pagedIds.push(...page.rows.map(({ sessionId }) => sessionId))
        const expectedIds = filterIds(sessions, (session) => canSee(caller, session))
        expect(pagedIds.toSorted()).toEqual([...expectedIds].toSorted())
        expect(index.list(filter, 1).total).toBe(expectedIds.size)
      },
    ),
    PROPERTY_OPTIONS,
  )
  index.close()
})

import { join } from 'node:path'
import * as fc from 'fast-check'
import { expect, onTestFinished, test } from 'vitest'
import { TokenRepository } from '../../daemon/auth/token-repository.ts'
import { addDefaultSslMode } from '../../daemon/cluster/postgres/connection-url.ts'
import { CLUSTER_PROTOCOL } from '../../daemon/cluster/postgres/schema.ts'
import { ClusterOutbox } from '../../daemon/cluster/replication/outbox.ts'
import { defineTableKinds } from '../../daemon/cluster/replication/table-records.ts'
import { MIGRATIONS } from '../../daemon/database/migrations/index.ts'
import { openStore } from '../../daemon/database/open.ts'
import { coalesceCalls } from '../../daemon/utils/coalesce.ts'
import { createTestDirectory } from '../support/fixtures.ts'

test.each([
  ['postgres://u:p@db.example.com/x', 'verify-full'],
  ['postgres://u@10.0.0.5:5433/x', 'verify-full'],
  ['postgres://u@localhost/x?host=db.example.com', 'verify-full'],
  ['postgres://u@db.example.com/x?sslmode=disable', 'disable'],
  ['postgres://u@LOCALHOST/x', null],
  ['postgres://u@127.0.0.1/x', null],
  ['postgres://u@[::1]/x', null],
  ['postgres://u@%2Frun%2Fpostgresql/x', null],
  ['postgres:///x?host=/run/postgresql', null],
])('%s has the sslmode %s', (url, expected) => {
  expect(new URL(addDefaultSslMode(url)).searchParams.get('sslmode')).toBe(expected)
})

test('records contain rows of the store, so a new store schema needs a decision about the protocol', () => {
  expect({ schema: MIGRATIONS.length, protocol: CLUSTER_PROTOCOL }).toEqual({ schema: 8, protocol: 1 })
})

test('coalesced runs never overlap, and each call is followed by the start of one', async () => {
  const property = fc.asyncProperty(
    fc.scheduler(),
    fc.integer({ min: 1, max: 8 }),
    async (scheduler, callCount) => {
      let [startCount, endCount] = [0, 0]
      const run = coalesceCalls(async () => {
        expect(startCount++).toBe(endCount)
        await scheduler.schedule(Promise.resolve())
        endCount++
      })
      const calls = Array.from({ length: callCount }, async () => {
        await scheduler.schedule(Promise.resolve())
        const earlierStartCount = startCount
        await run()
        expect(endCount).toBeGreaterThan(earlierStartCount)
      })
      await scheduler.waitFor(Promise.all(calls))
      expect(startCount).toBeLessThanOrEqual(callCount)
    },
  )
  await fc.assert(property, { seed: 1 })
})

test('the outbox has existing tokens and each later change once, but no import and no token of a command', async () => {
  const home = createTestDirectory()
  const store = openStore(join(home, 'state.db'))
  onTestFinished(() => store.close())
  const [tokens, outbox] = [new TokenRepository(store, home), new ClusterOutbox(store)]
  const ignoreImport = () => {}
  const kinds = defineTableKinds(store, outbox, () => 'a', {
    onTokensChanged: ignoreImport,
    onMcpSessionChanged: ignoreImport,
    onSubscriptionChanged: ignoreImport,
  })
  await tokens.create({ name: 'early' })
  await store.write(() => outbox.enable(kinds))
  const [entry] = outbox.listOldest(10, { isDeferred: true })

  await tokens.createLocalToken('cli', 60_000)
  await tokens.rotate('early')
  await store.write(() => outbox.remove(entry))
  expect(outbox.listOldest(10)).toMatchObject([{ kind: 'token', id: entry.id }])

  const value = { ...kinds[0].read(entry.id), identity: 'other', hash: 'other', name: 'imported' }
  await store.write(() =>
    outbox.importRecords(() => kinds[0].write({ kind: 'token', id: '["other"]', value, publisher: 'b' })),
  )
  expect(tokens.list().map(({ name }) => name)).toEqual(['early', 'imported'])
  expect(outbox.count()).toBe(1)
})

import { closeSync, openSync, readdirSync, readFileSync, statSync, writeFileSync, writeSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { DatabaseSync } from 'node:sqlite'
import { expect, test, vi } from 'vitest'
import { TaskRepository } from '../../daemon/tasks/repository.ts'
import { openStoreWithKey } from '../../daemon/database/open.ts'
import { StorageError } from '../../daemon/database/store.ts'
import { createTestDirectory } from '../support/fixtures.ts'
import { createTaskRow } from '../tasks/rows.ts'

const SECRET = 'rename the launch codes'

async function createStoreWithTask(key) {
  const path = join(createTestDirectory(), 'state.db')
  const store = openStoreWithKey(path, key)
  const repository = new TaskRepository(store)
  await store.write(() => {
    repository.insert(createTaskRow({ id: 'a', title: SECRET }))
    repository.writeTexts('a', { message: SECRET })
  })
  store.close()
  return path
}

const readDatabaseFiles = (path) =>
  Buffer.concat(readdirSync(dirname(path)).map((name) => readFileSync(join(dirname(path), name))))

function expectOpenError(path, key, message) {
  const originalBytes = readFileSync(path)
  expect(() => openStoreWithKey(path, key)).toThrow(message)
  expect(readFileSync(path).equals(originalBytes)).toBe(true)
}

test('the database file has mode 0600, and a key added later encrypts existing rows', async () => {
  const path = await createStoreWithTask()
  expect(statSync(path).mode & 0o777).toBe(0o600)
  expect(readDatabaseFiles(path).includes(SECRET)).toBe(true)

  const store = openStoreWithKey(path, 'passphrase')
  expect(readDatabaseFiles(path).includes(SECRET)).toBe(false)
  expect(new TaskRepository(store).readText('a', 'message')).toBe(SECRET)
  expect(new TaskRepository(store).get('a').title).toBe(SECRET)
  store.close()
})

test('the database file has mode 0600 even if it existed as an empty file', () => {
  const path = join(createTestDirectory(), 'state.db')
  writeFileSync(path, '', { mode: 0o644 })
  openStoreWithKey(path, undefined).close()
  expect(statSync(path).mode & 0o777).toBe(0o600)
})

test('an interrupted encryption is completed at the next start', async () => {
  const path = await createStoreWithTask()
  const db = new DatabaseSync(path)
  db.exec(`REPLACE INTO meta VALUES ('old', '${SECRET.repeat(5000)}'); DELETE FROM meta WHERE key = 'old'`)
  db.close()
  const execSpy = vi.spyOn(DatabaseSync.prototype, 'exec').mockImplementation(function (
    this: DatabaseSync,
    sql,
  ) {
    for (const statement of sql.split(';')) {
      if (statement.includes('VACUUM')) {
        this.close()
        throw new Error('database or disk is full')
      }
      this.prepare(statement).all()
    }
  })
  expect(() => openStoreWithKey(path, 'passphrase')).toThrow('disk is full')
  execSpy.mockRestore()
  expect(readDatabaseFiles(path).includes(SECRET)).toBe(true)

  openStoreWithKey(path, 'passphrase').close()
  expect(readDatabaseFiles(path).includes(SECRET)).toBe(false)
})

test('a wrong or missing key fails the open without modifying the file', async () => {
  const path = await createStoreWithTask('right')
  expectOpenError(path, 'wrong', /wrong key/)
  expectOpenError(path, undefined, /is encrypted, and no queuePersistKey is set/)
})

test('a corrupt database, a non-database file and a newer schema fail the open without modifying the file', async () => {
  const corruptPath = await createStoreWithTask()
  const descriptor = openSync(corruptPath, 'r+')
  writeSync(descriptor, Buffer.alloc(4096, 0xff), 0, 4096, 4096 * 3)
  closeSync(descriptor)
  expectOpenError(corruptPath, undefined, /is corrupt/)

  const jsonPath = join(createTestDirectory(), 'queue.json')
  writeFileSync(jsonPath, JSON.stringify({ tasks: Array(50).fill('an old queue') }))
  expectOpenError(jsonPath, undefined, /not a dsh-sidecar store/)

  const newerSchemaPath = await createStoreWithTask()
  const db = new DatabaseSync(newerSchemaPath)
  db.exec('PRAGMA user_version = 999')
  db.close()
  expectOpenError(newerSchemaPath, undefined, /newer dsh-sidecar \(schema 999/)
})

test('writes in one tick share a commit, and only the one that throws is rolled back', async () => {
  const store = openStoreWithKey(await createStoreWithTask())
  const repository = new TaskRepository(store)
  const outcomes = await Promise.allSettled([
    store.write(() => repository.insert(createTaskRow({ id: 'committed' }))),
    store.write(() => [
      repository.insert(createTaskRow({ id: 'rolled-back' })),
      repository.insert(createTaskRow({ id: 'a' })),
    ]),
  ])
  expect(outcomes.map(({ status }) => status)).toEqual(['fulfilled', 'rejected'])
  expect(repository.listUnfinished().map(({ id }) => id)).toEqual(['a', 'committed'])
  store.close()
})

test('a full database rejects all writes, and recovers when space is available', async () => {
  const store = openStoreWithKey(await createStoreWithTask())
  const repository = new TaskRepository(store)
  const insertTask = (id, titleLength) =>
    store.write(() => repository.insert(createTaskRow({ id, title: 'x'.repeat(titleLength) })))
  store.get('PRAGMA max_page_count = 1')
  const outcomes = await Promise.allSettled([insertTask('small', 1), insertTask('large', 100_000)])
  expect(outcomes.map(({ reason }) => reason instanceof StorageError)).toEqual([true, true])
  expect(repository.countByStatus().queued).toBe(1)

  store.get('PRAGMA max_page_count = 100000')
  await insertTask('large', 100_000)
  expect(repository.countByStatus().queued).toBe(2)
  store.close()
})

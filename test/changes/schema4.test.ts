import { existsSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { getClonePaths } from '../../daemon/changes/clone-manager.ts'
import { StorageLayout } from '../../daemon/changes/storage-layout.ts'
import { git } from '../../scripts/harness/system.ts'
import { readText } from '../support/tasks.ts'
import { ChangesFixture, COMMIT, runShell, useHost } from './fixture.ts'
import { createLines } from './support.ts'
import { readTree } from './tree.ts'

const fixture = new ChangesFixture(useHost().host)
const { changes, store } = fixture
const layout = new StorageLayout(fixture.home)
const createOrigin = () => fixture.createDirectory({ list: createLines(9), image: '\0old' }, COMMIT)

/** Schema 4 has a patch with a pack of its text files, no trees, and a clone that borrows its origin's objects. */
async function convertToSchema4(...tasks) {
  const [{ cwd, workdir }] = tasks
  for (const { id } of tasks) {
    const objects = layout.getObjectDirectory(id, workdir)
    runShell(layout.getPatchDirectory(id), `cp ${objects}/pack/*.pack versions.pack; rm -rf ${objects}`)
  }
  if (cwd !== workdir) {
    const { store: cloneStore } = getClonePaths(changes.clones.require(workdir))
    runShell(
      workdir,
      `rm -rf .git ${cloneStore}; git clone -qn --shared ${cwd} ../new; mv ../new/.git .; git reset -q`,
    )
  }
  await store.write(() => {
    store.run('UPDATE changes SET before_tree = NULL, after_tree = NULL WHERE workdir = :workdir', {
      workdir,
    })
    store.run('UPDATE clones SET trees = NULL WHERE workdir = :workdir', { workdir })
  })
}

test('the patch of a task outside a clone is reverted around a later edit', async () => {
  const origin = createOrigin()
  const before = readTree(origin)
  const task = await fixture.runTask(
    origin,
    String.raw`sed -i s/1/one/ list; printf '\0new' > image; touch new`,
  )
  await convertToSchema4(task)
  runShell(origin, 'sed -i s/9/nine/ list')
  await changes.revertChanges(task)
  expect(readText(origin, 'list')).toBe(createLines(9).replace('9', 'nine'))
  expect({ ...readTree(origin), list: before.list }).toEqual(before)
})

test('the patches of a clone become commits, and merge with an origin that has changed', async () => {
  const origin = createOrigin()
  const first = await fixture.runTask(await fixture.createClone(origin), 'sed -i s/1/one/ list')
  const second = await fixture.runTask(first, 'sed -i s/2/two/ list; rm image')
  await convertToSchema4(first, second)
  runShell(origin, 'sed -i s/4/four/ list; git commit -qam user')
  await fixture.applyToBranch(second)
  expect(git(origin, 'rev-list', '--count', 'main..work')).toBe('2')
  await changes.applyChanges(await fixture.runTask(second, 'touch third'))
  expect(readText(origin, 'list')).toMatch(/^one\ntwo\n3\nfour\n/)
  expect(Object.keys(readTree(origin)).sort()).toEqual(['list', 'third'])
})

test('work in a clone that has no patch is applied', async () => {
  const origin = createOrigin()
  const task = await fixture.runTask(await fixture.createClone(origin), 'echo work > new')
  await convertToSchema4(task)
  await store.write(() =>
    store.run(`UPDATE changes SET problem = 'Too large.' WHERE job_id = :id`, { id: task.id }),
  )
  await changes.applyChanges(task)
  expect(readText(origin, 'new')).toBe('work\n')
})

test('an interrupted apply is rolled back', async () => {
  const origin = createOrigin()
  const before = readTree(origin)
  runShell(
    origin,
    `export GIT_DIR=.dsh-sidecar-old; git init -q --bare; export GIT_WORK_TREE=.
    git add list image; before=$(git write-tree); echo 10 >> list; touch new; git add list new
    echo "$before $(git write-tree)" > $GIT_DIR/journal`,
  )
  await store.write(() =>
    store.run(`INSERT INTO patchings VALUES ('old', :origin, '{"taskIds": []}')`, { origin }),
  )
  await changes.recover()
  expect(existsSync(join(origin, '.dsh-sidecar-old'))).toBe(false)
  expect(readTree(origin)).toEqual(before)
})

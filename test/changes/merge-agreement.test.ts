import { chmodSync, existsSync, mkdirSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import * as fc from 'fast-check'
import { expect, test } from 'vitest'
import { COMMIT, ChangesFixture, runShell, useHost } from './fixture.ts'
import { readTree } from './tree.ts'

const fixture = new ChangesFixture(useHost().host)
const LINE_COUNT = 12
const TEXT_PATHS = ['a.txt', 'b.txt', 'lib/c.txt']
const FILES = {
  ...Object.fromEntries(
    TEXT_PATHS.map((path) => [
      path,
      Array.from({ length: LINE_COUNT }, (_, line) => `line ${line} of ${path}\n`).join(''),
    ]),
  ),
  'image.bin': Uint8Array.of(0, 1, 2),
}

const edit = fc.record({
  kind: fc.constantFrom(
    'replace',
    'replace',
    'insert',
    'remove',
    'rename',
    'rename',
    'chmod',
    'delete',
    'add',
    'binary',
  ),
  path: fc.constantFrom(...TEXT_PATHS),
  newPath: fc.constantFrom('new.txt', 'other.txt', 'lib/new.txt', 'src/c.txt'),
  line: fc.nat(LINE_COUNT - 1),
  value: fc.nat(2),
})

function applyEdit(directory, { kind, path, newPath, line, value }) {
  const [file, newFile] = [join(directory, path), join(directory, newPath)]
  if (kind === 'binary') return writeFileSync(join(directory, 'image.bin'), Uint8Array.of(0, 9, value))
  mkdirSync(dirname(newFile), { recursive: true })
  if (kind === 'add') return writeFileSync(newFile, `added ${value}\n`)
  if (!existsSync(file)) return
  if (kind === 'rename') return renameSync(file, newFile)
  if (kind === 'chmod') return chmodSync(file, 0o755)
  if (kind === 'delete') return rmSync(file)
  const lines = readFileSync(file, 'utf8').split(/(?<=\n)/)
  lines.splice(line, kind === 'insert' ? 0 : 1, ...(kind === 'remove' ? [] : [`edit ${value}\n`]))
  writeFileSync(file, lines.join(''))
}

/** Returns the tree that `git merge` gives, or undefined if it conflicts. */
function mergeWithGit(taskEdits, userEdits) {
  const directory = fixture.createDirectory(FILES, COMMIT)
  for (const [branch, edits] of Object.entries({ task: taskEdits, user: userEdits })) {
    runShell(directory, `git checkout -qb ${branch} main`)
    for (const step of edits) applyEdit(directory, step)
    runShell(directory, 'git add -A; git commit -q --allow-empty -m edit; git clean -qfd')
  }
  return runShell(directory, 'git merge -q task >/dev/null 2>&1 && echo merged || true')
    ? readTree(directory)
    : undefined
}

test(
  'an apply agrees with git merge, and a revert then restores every byte',
  { timeout: 600_000 },
  async () => {
    const edits = fc.array(edit, { minLength: 1, maxLength: 3 })
    const counts = { merged: 0, conflicted: 0 }
    const property = fc.asyncProperty(edits, edits, async (taskEdits, userEdits) => {
      const origin = fixture.createDirectory(FILES, COMMIT)
      const task = await fixture.runTask(await fixture.createClone(origin), (directory) =>
        taskEdits.forEach((step) => applyEdit(directory, step)),
      )
      for (const step of userEdits) applyEdit(origin, step)
      const [before, expected] = [readTree(origin), mergeWithGit(taskEdits, userEdits)]
      const errorCode = await fixture.changes.applyChanges(task).then(
        () => undefined,
        ({ code }) => code,
      )
      expect({ errorCode, tree: readTree(origin) }).toEqual({
        errorCode: expected ? undefined : 'conflict',
        tree: expected ?? before,
      })
      counts[expected ? 'merged' : 'conflicted']++
      await fixture.changes.discardClone(task)
      if (!expected) return
      await fixture.changes.revertChanges(task)
      expect(readTree(origin)).toEqual(before)
    })
    await fc.assert(property, { seed: 1, numRuns: Number(process.env.RUNS ?? 40), endOnFailure: true })
    expect(Math.min(counts.merged, counts.conflicted)).toBeGreaterThan(5)
  },
)

import { chmodSync, mkdirSync, renameSync, rmSync, symlinkSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import * as fc from 'fast-check'
import { expect, test } from 'vitest'
import { COMMIT, ChangesFixture, runShell, useHost } from './fixture.ts'
import { diffTrees, getFileStatuses, readTree } from './tree.ts'

const fixture = new ChangesFixture(useHost().host)

const NAMES = [
  'a',
  'b.txt',
  'with space',
  '-rf',
  '"quoted"',
  'back\\slash',
  'tab\t',
  'new\nline',
  '文件',
  '*',
  ':(top)x',
  '$(id)',
  "it's ",
  '?? a',
  '\u0001',
]
const ATTRIBUTES = [
  '',
  '* text=auto',
  '* text eol=crlf',
  '* ident',
  '* binary',
  '* filter=upper',
  '*.txt working-tree-encoding=ISO-8859-1',
]
const LINES = [
  'one\n',
  'two\r\n',
  '$Id$\n',
  '$Id: 1 $\n',
  'trailing \n',
  '\n',
  'no end',
  '\r',
  'é\n',
  '--- a/x\n',
  'diff --git a b\n',
]

const path = fc
  .array(fc.constantFrom(...NAMES), { minLength: 1, maxLength: 2 })
  .map((names) => names.join('/'))
const content = fc.oneof(
  { weight: 3, arbitrary: fc.array(fc.constantFrom(...LINES)).map((lines) => Buffer.from(lines.join(''))) },
  { weight: 1, arbitrary: fc.uint8Array({ maxLength: 200 }) },
)
const edit = fc.record({
  kind: fc.constantFrom(
    'write',
    'executable',
    'link',
    'overwrite',
    'append',
    'remove',
    'rename',
    'chmod',
    'nest',
  ),
  path,
  content,
  /** Index into the existing files, modulo their count. */
  fileIndex: fc.nat(),
})
type Edit = typeof edit extends fc.Arbitrary<infer T> ? T : never

/** Removes any entry that conflicts with a file at `path`, and returns the absolute path. */
function preparePath(directory: string, path: string): string {
  const absolutePath = join(directory, path)
  if (dirname(path) in readTree(directory)) rmSync(dirname(absolutePath))
  rmSync(absolutePath, { recursive: true, force: true })
  mkdirSync(dirname(absolutePath), { recursive: true })
  return absolutePath
}

function applyEdit(directory: string, { kind, path, content, fileIndex }: Edit): void {
  const tree = readTree(directory)
  const existingPaths = Object.keys(tree).filter((name) => name !== '.gitattributes')
  const selectedPath = existingPaths[fileIndex % existingPaths.length]
  if (selectedPath === undefined || kind === 'write' || kind === 'executable')
    return writeFileSync(preparePath(directory, path), content, {
      mode: kind === 'executable' ? 0o755 : 0o644,
    })
  const absolutePath = join(directory, selectedPath)
  if (kind === 'link')
    return symlinkSync(`nowhere/${path}`, preparePath(directory, fileIndex % 2 ? path : selectedPath))
  if (kind === 'remove') return rmSync(absolutePath)
  if (kind === 'rename') {
    renameSync(absolutePath, join(directory, 'moving'))
    return renameSync(join(directory, 'moving'), preparePath(directory, path))
  }
  if (kind === 'nest' && !selectedPath.includes('/'))
    return writeFileSync(preparePath(directory, `${selectedPath}/a`), content)
  if (kind === 'overwrite' || tree[selectedPath]?.startsWith('link'))
    return writeFileSync(preparePath(directory, selectedPath), content)
  if (kind === 'chmod')
    return chmodSync(absolutePath, tree[selectedPath]?.startsWith('executable') ? 0o644 : 0o755)
  writeFileSync(absolutePath, content, { flag: 'a' })
}

test(
  'for any edits, the changed file list is correct and a revert restores every byte',
  { timeout: 600_000 },
  async () => {
    const scenario = fc.record({
      initialEdits: fc.array(edit, { minLength: 6, maxLength: 16 }),
      edits: fc.array(edit, { minLength: 4, maxLength: 16 }),
      attributes: fc.constantFrom(...ATTRIBUTES),
      autocrlf: fc.constantFrom('true', 'input', 'false'),
      isRepository: fc.constantFrom(true, true, false),
      isIsolated: fc.boolean(),
    })
    await fc.assert(
      fc.asyncProperty(
        scenario,
        async ({ initialEdits, edits, attributes, autocrlf, isRepository, isIsolated }) => {
          const origin = fixture.createDirectory({ '.gitattributes': `${attributes}\n` })
          for (const step of initialEdits) applyEdit(origin, step)
          if (isRepository)
            runShell(
              origin,
              `git init -q; git config core.autocrlf ${autocrlf}; git config filter.upper.clean 'tr a-z A-Z'; ${COMMIT}`,
            )
          const before = readTree(origin)

          const task = await fixture.runTask(
            isIsolated ? await fixture.createClone(origin) : origin,
            (directory) => {
              for (const step of edits) applyEdit(directory, step)
            },
          )
          const after = readTree(task.workdir)
          expect(task.warnings).toEqual([])
          expect(getFileStatuses(task.files)).toEqual(diffTrees(before, after))

          if (isIsolated) {
            await fixture.changes.applyChanges(task)
            expect(readTree(origin)).toEqual(after)
            await fixture.changes.discardClone(task)
          }
          await fixture.changes.revertChanges(task)
          expect(readTree(origin)).toEqual(before)
        },
      ),
      { seed: 4, numRuns: 25, endOnFailure: true },
    )
  },
)

import { execFileSync } from 'node:child_process'
import { chmodSync, renameSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { findLanguage } from '../../plugin/panel/diff/highlight.ts'
import { groupChanges, interleaveChanges, parseFiles } from '../../plugin/panel/diff/parse.ts'
import { git, initRepo, writeFiles, type Files } from '../../scripts/harness/system.ts'
import { createTestDirectory } from '../support/fixtures.ts'

/** Parses git's own diff of `editFiles`. */
function parseEdit(files: Files, editFiles: (directory: string) => void) {
  const cwd = initRepo(writeFiles(createTestDirectory(), files))
  editFiles(cwd)
  git(cwd, 'add', '--all')
  const args = ['-c', 'core.quotePath=false', 'diff', '--cached', '--find-renames']
  return parseFiles(execFileSync('git', args, { cwd, encoding: 'utf8' }))
}

test('paths with spaces, quotes, escapes and non-ASCII characters are read exactly', () => {
  const paths = ['a b/c.txt', 'say "hi".txt', 'tab\t.txt', 'x b/y\\z', '文档.md']
  const files = parseEdit({ seed: '' }, (cwd) =>
    writeFiles(cwd, Object.fromEntries(paths.map((path) => [path, `${path}\n`]))),
  )
  expect(files.map(({ path }) => path)).toEqual(paths)
})

test('reports changes that have no changed lines', () => {
  const files = parseEdit(
    { binary: '\0a', deleted: 'd\n', mode: 'm\n', newline: 'n\n', 'old name': 'o\n' },
    (cwd) => {
      writeFiles(cwd, { binary: '\0b', empty: '', newline: 'n' })
      rmSync(join(cwd, 'deleted'))
      chmodSync(join(cwd, 'mode'), 0o755)
      renameSync(join(cwd, 'old name'), join(cwd, 'renamed "file"'))
    },
  )
  expect(files).toMatchObject([
    { path: 'binary', status: 'modified', isBinary: true },
    { path: 'deleted', status: 'deleted', removed: 1 },
    { path: 'empty', status: 'added', mode: undefined, hunks: [] },
    { path: 'mode', mode: '100644 → 100755' },
    { path: 'newline', missingNewline: 'new' },
    { path: 'renamed "file"', from: 'old name', status: 'renamed' },
  ])
})

test('lines that resemble diff headers are content, and replaced lines are paired', () => {
  const [file, ...otherFiles] = parseEdit({ 'a.sql': '-- one\nBinary file\nsame\n' }, (cwd) =>
    writeFiles(cwd, { 'a.sql': '++ one\ndiff --git a/x b/x\nrename to\u202e y\nsame\n' }),
  )
  expect(otherFiles).toEqual([])
  expect(file).toMatchObject({ path: 'a.sql', isBinary: false, added: 3, removed: 2 })
  expect(
    groupChanges(file.hunks[0].changes)
      .flatMap(interleaveChanges)
      .map(({ content }) => content),
  ).toEqual(['-- one', '++ one', 'Binary file', 'diff --git a/x b/x', 'rename to<U+202E> y', 'same'])
})

test('carriage returns are shown only if line endings differ', () => {
  const files = parseEdit({ converted: 'a\n', windows: 'a\r\n' }, (cwd) =>
    writeFiles(cwd, { converted: 'a\r\n', windows: 'b\r\nc' }),
  )
  expect(files.map(({ hunks }) => hunks[0].changes.map(({ content }) => content))).toEqual([
    ['a', 'a<U+000D>'],
    ['a', 'b', 'c'],
  ])
})

test.each([
  ['src/a.TSX', 'tsx'],
  ['a.rs', 'rust'],
  ['deploy/Dockerfile', 'dockerfile'],
  ['a.extend', undefined],
  ['constructor', undefined],
])('the language of %s is %s', (path, expected) => expect(findLanguage(path)).toBe(expected))

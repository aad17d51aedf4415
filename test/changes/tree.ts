// Reads directory contents without git, as an independent oracle for the change tests.
import { createHash } from 'node:crypto'
import { lstatSync, readdirSync, readFileSync, readlinkSync } from 'node:fs'
import type { ChangedFile } from '../../daemon/changes/types.ts'

export type Tree = Record<string, string>

/** Maps each file under `directory` to its type and content hash, and each symlink to its target. */
export function readTree(directory: string, isExcluded = (path: string) => /(^|\/)\.git$/.test(path)): Tree {
  const tree: Tree = {}
  const visitDirectory = (parentPath: Buffer, prefix: string) => {
    for (const name of readdirSync(parentPath, 'buffer')) {
      const path = prefix + name.toString()
      if (isExcluded(path)) continue
      const absolutePath = Buffer.concat([parentPath, Buffer.from('/'), name])
      const stat = lstatSync(absolutePath)
      if (stat.isDirectory()) visitDirectory(absolutePath, `${path}/`)
      else if (stat.isSymbolicLink()) tree[path] = `link ${readlinkSync(absolutePath)}`
      else if (stat.isFile())
        tree[path] =
          `${stat.mode & 0o100 ? 'executable' : 'file'} ${createHash('sha1').update(readFileSync(absolutePath)).digest('hex')}`
    }
  }
  visitDirectory(Buffer.from(directory), '')
  return tree
}

/** Like `readTree`, but includes .git entries. */
export const readTreeWithGit = (directory: string) => readTree(directory, () => false)

export function diffTrees(before: Tree, after: Tree): Record<string, string> {
  const changedPaths = Object.keys({ ...before, ...after }).filter((path) => before[path] !== after[path])
  return Object.fromEntries(
    changedPaths.map((path) => [path, !before[path] ? 'added' : after[path] ? 'modified' : 'deleted']),
  )
}

/** Converts `files` to the format of `diffTrees`: a rename becomes a deletion and an addition. */
export function getFileStatuses(files: ChangedFile[] | null): Record<string, string> | null {
  if (!files) return null
  return Object.fromEntries(
    files.flatMap(({ path, status, from }) =>
      from === undefined
        ? [[path, status]]
        : [
            [from, 'deleted'],
            [path, 'added'],
          ],
    ),
  )
}

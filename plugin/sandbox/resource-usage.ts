// Measures a sandbox through its own procfs. A cgroup would be exact, but an unprivileged user often has none.
import { readdirSync, statfsSync } from 'node:fs'
import { readSmallFile } from '../../shared/files.ts'
import type { SandboxPolicy } from '../../shared/sandbox.ts'
import { takeFirstChars } from '../text.ts'

const COMMAND_LINE_CHARS = 200

/** Returns the procfs directories of the sandbox's processes, without PID 1. */
function listProcessDirectories(rootPath: string): string[] {
  return readdirSync(`${rootPath}/proc`)
    .filter((name) => /^\d+$/.test(name) && name !== '1')
    .map((pid) => `${rootPath}/proc/${pid}`)
}

export function listCommandLines(rootPath: string): string[] {
  return listProcessDirectories(rootPath)
    .map((directory) => (readSmallFile(`${directory}/cmdline`) ?? '').replaceAll('\0', ' ').trim())
    .filter(Boolean)
    .map((commandLine) => takeFirstChars(commandLine, COMMAND_LINE_CHARS))
}

/** Sums the fields of a procfs file that `fieldPattern` matches, in bytes. */
function sumFields(text: string, fieldPattern: RegExp): number {
  return [...text.matchAll(fieldPattern)].reduce((sum, [, kibibytes]) => sum + Number(kibibytes) * 1024, 0)
}

/** Fast, but counts a page once for each process that shares it. */
function readResidentBytes(directory: string): number {
  return sumFields(readSmallFile(`${directory}/status`) ?? '', /^(?:RssAnon|RssShmem|VmSwap):\s+(\d+)/gm)
}

/** Exact, but walks the page tables. `smaps_rollup` is unreadable for a non-dumpable process. */
function readProportionalBytes(directory: string): number {
  const rollup = readSmallFile(`${directory}/smaps_rollup`)
  return rollup
    ? sumFields(rollup, /^(?:Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+)/gm)
    : readResidentBytes(directory)
}

/** Returns an error message if the sandbox exceeds a limit. File-backed pages do not count: they can be evicted. */
export function findLimitViolation(
  rootPath: string,
  { maxMemoryBytes, maxProcessCount }: Pick<SandboxPolicy, 'maxMemoryBytes' | 'maxProcessCount'>,
): string | undefined {
  const directories = listProcessDirectories(rootPath)
  if (directories.length > maxProcessCount)
    return `stopped at the limit of ${maxProcessCount} processes (maxTaskProcesses). Run fewer processes concurrently, or raise the limit`
  const { blocks, bfree, bsize } = statfsSync(`${rootPath}/dev/shm`)
  const exceedsLimit = (readBytes: (directory: string) => number) =>
    directories.reduce((sum, directory) => sum + readBytes(directory), (blocks - bfree) * bsize) >=
    maxMemoryBytes
  return exceedsLimit(readResidentBytes) && exceedsLimit(readProportionalBytes)
    ? `stopped at the limit of ${maxMemoryBytes} bytes of memory (maxTaskMemoryBytes). Use less memory, or raise the limit`
    : undefined
}

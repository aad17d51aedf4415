// Follows a shell command through the package scripts, make targets and shell scripts that it runs.
import { basename, dirname, join } from 'node:path'
import type { Git } from './git.ts'
import { parseManifest, type Manifest } from './manifest.ts'

export const SCRIPT_RUNNER = /\b(npm|pnpm|yarn|bun|turbo|nx|lerna|run-[sp]|npm-run-all|node --run)\b/
const WORKSPACE_COMMAND = /\b(turbo|nx|lerna|workspaces?|pnpm .*(-r|--recursive|--filter|-F)|npm .*-ws?)\b/
const DIRECTORY_ARGUMENT = /(?:\bcd|\s-C|--(?:prefix|dir|directory|cwd))[ =]+["']?([\w@./-]+)/g
/** An option whose value is a file to load. */
const FILE_OPTION = /\s(?:--(?:require|import|config|file)|-r)[\s=]+["']?([\w@./-]+)/g
/** The words that can precede the file that a command runs: interpreters, wrappers, keywords and their arguments. */
const PREFIX_WORD = new RegExp(
  `^(${[
    String.raw`(\S*/)?((ba|z|da)?sh|node|tsx|ts-node|bun|deno|python[\d.]*|ruby|perl|php|env)|source|\.`,
    'timeout|time|nice|exec|command|npx|cross-env|xvfb-run|uv|poetry|pipenv|pnpm|yarn|bundle|run',
    String.raw`if|then|else|do|!|\{|pipefail|\d+[smh]?|\w+=.*|(?!--test$)-.*`,
  ].join('|')})$`,
)
const MAKE_RULE = /^([^\s#:=.][^#:=\n]*):(?!=)(.*)((?:\n\t.*)*)/gm
const SHELL_SHEBANG = /^#!.*\b(ba|z|da)?sh\b/
const MAX_DEPTH = 5
const MAX_DIRECTORIES = 50

/** Returns '' if `name` is not a blob. */
export const readBlob = (git: Git, name: string) =>
  git.readBytes(['cat-file', 'blob', name]).then(String, () => '')

const splitWords = (text: string) => text.split(/[\s;&|()"']+/)

/** Returns the package scripts that `command` runs, directly or through others, sorted by name. */
export function selectScripts(command: string, { scripts }: Manifest = {}): [string, string][] {
  const selected = new Map<string, string>()
  const visitCommand = (text: string) => {
    if (!SCRIPT_RUNNER.test(text)) return
    const words = splitWords(text).map((word) => (word === 't' ? 'test' : word))
    for (const [name, script] of Object.entries(scripts ?? {})) {
      const selectsScript = (word: string) =>
        word.endsWith(':*')
          ? name.startsWith(word.slice(0, -1))
          : ['', 'pre', 'post'].some((hook) => name === hook + word)
      if (!selected.has(name) && words.some(selectsScript)) {
        selected.set(name, String(script))
        visitCommand(String(script))
      }
    }
  }
  visitCommand(command)
  return [...selected].sort(([a], [b]) => a.localeCompare(b))
}

/** Returns the recipes of the targets that `command` makes, with a `make` command for their prerequisites. */
function selectRecipes(command: string, makefile: string): string[] {
  const rules = [...makefile.matchAll(MAKE_RULE)]
  return (command.match(/\bmake\b[^;&|\n]*/g) ?? []).flatMap((invocation) => {
    const targets = splitWords(invocation).slice(1)
    const matchedRules = rules.filter(([, names = '']) =>
      splitWords(names).some((name) => name && targets.includes(name)),
    )
    return (matchedRules.length > 0 ? matchedRules : rules.slice(0, 1)).flatMap(
      ([, , prerequisites = '', recipe = '']) => [
        ...(splitWords(prerequisites).some((name) => rules.some(([, names]) => names?.trim() === name))
          ? [`make ${prerequisites}`]
          : []),
        recipe.replace(/\t[@+-]*/g, '').replace(/\$[({]MAKE[)}]/g, 'make'),
      ],
    )
  })
}

/** The arguments of `node --test` are tests, and are omitted. */
function listExecutedNames(command: string): string[] {
  const executables = command
    .replace(FILE_OPTION, '')
    .split(/[;&|()`\n]/)
    .map(
      (simpleCommand) =>
        simpleCommand
          .replace(/["']/g, '')
          .split(/\s+/)
          .find((word) => word && !PREFIX_WORD.test(word)) ?? '',
    )
  return [...executables, ...[...command.matchAll(FILE_OPTION)].map(([, name = '']) => name)].map((name) =>
    name.replace(/^\$\{?\w+\}?\//, ''),
  )
}

/** Returns `command` with the text of all that it runs in `tree`, and the decoded paths of the files that it runs. */
export async function expandCommand(git: Git, tree: string, treePaths: string[], command: string) {
  const paths = new Set(treePaths)
  const blobs = new Map<string, string>()
  const readFile = async (path: string) => {
    if (paths.has(path) && !blobs.has(path)) blobs.set(path, await readBlob(git, `${tree}:${path}`))
    return blobs.get(path) ?? ''
  }
  const [texts, directories, executedPaths] = [new Set([command]), new Set(['.']), new Set<string>()]
  const joinTexts = () => [...texts].join('\n')
  for (let depth = 0, textCount = 0; depth < MAX_DEPTH && textCount < texts.size; depth++) {
    textCount = texts.size
    const text = joinTexts()
    for (const [, directory = ''] of text.matchAll(DIRECTORY_ARGUMENT)) directories.add(directory)
    if (WORKSPACE_COMMAND.test(text))
      for (const path of paths) if (basename(path) === 'package.json') directories.add(dirname(path))
    const names = listExecutedNames(text)
    for (const directory of [...directories].slice(0, MAX_DIRECTORIES)) {
      const manifest = SCRIPT_RUNNER.test(text) ? await readFile(join(directory, 'package.json')) : ''
      for (const [, script] of selectScripts(text, parseManifest(manifest))) texts.add(script)
      const makefile = /\bmake\b/.test(text) ? await readFile(join(directory, 'Makefile')) : ''
      for (const recipe of selectRecipes(text, makefile)) texts.add(recipe)
      for (const path of names.map((name) => join(directory, name)).filter((name) => paths.has(name))) {
        executedPaths.add(path)
        const content = await readFile(path)
        if (!path.endsWith('sh') && !SHELL_SHEBANG.test(content)) continue
        texts.add(content.replace(/^\s*#.*/gm, ''))
        directories.add(dirname(path))
      }
    }
  }
  return { command: joinTexts(), executedPaths }
}

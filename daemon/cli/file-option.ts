import { readFileSync } from 'node:fs'
import { basename } from 'node:path'
import { expandPath } from '../../shared/home.ts'
import type { FileArgument } from '../tasks/input-files.ts'
import { wrapSystemErrors } from '../utils/errors.ts'
import { quoteValue } from '../utils/parse.ts'
import { parseYaml } from '../utils/yaml.ts'

/** Argument parser for `--file [TARGET=]SOURCE`. The default target is the source's base name. */
export function collectFiles(value: string, previous: FileArgument[] = []): FileArgument[] {
  const [, target, source = value] = /^([^=]+)=(.+)$/s.exec(value) ?? []
  const content = wrapSystemErrors(`Cannot read ${quoteValue(source)}`, 'Pass the path of a file.', () =>
    readFileSync(expandPath(source), 'base64'),
  )
  return [...previous, { path: target ?? basename(source), content, encoding: 'base64' }]
}

/** Argument parser for `--output-schema`. YAML is a superset of JSON, so the file can be either. */
export function readSchemaFile(path: string): unknown {
  const bytes = wrapSystemErrors(`Cannot read ${quoteValue(path)}`, 'Pass the path of a file.', () =>
    readFileSync(expandPath(path)),
  )
  return parseYaml(bytes, path, { isJson: () => true })
}

import { format, resolveConfig } from 'prettier'
import { z } from 'zod'
import { getEnvName } from '../../daemon/config/layers.ts'
import { SECRET_KEYS, sections } from '../../daemon/config/schema.ts'
import type { Tool } from '../../daemon/tools/define.ts'
import { tools } from '../../daemon/tools/index.ts'
import { resources } from '../../daemon/resources/index.ts'
import { CALL_ERRORS, TASK_ERRORS } from '../../shared/errors.ts'

type Schema = z.core.JSONSchema.JSONSchema

const GENERATED_NOTICE = '<!-- Generated from the definitions by `npm run docs`. -->'

const renderCode = (text: string) => `\`${text}\``
const renderRow = (cells: string[]) => `| ${cells.map((cell) => cell.replaceAll('|', '\\|')).join(' | ')} |`
const renderTable = (header: string[], rows: string[][]) =>
  [header, header.map(() => '---'), ...rows].map(renderRow).join('\n')

function describeType(schema: Schema): string {
  if (schema.enum) return schema.enum.map((value) => renderCode(String(value))).join(', ')
  if (schema.type === 'array') return `list of ${describeType(schema.items as Schema)}`
  if (schema.type === 'object') return renderCode(`{${Object.keys(schema.properties ?? {}).join(', ')}}`)
  const { minimum = 0, maximum = Infinity } = schema
  if (schema.type === 'integer' && maximum < 1e9) return `integer, ${minimum} to ${maximum}`
  return schema.type === 'integer' && minimum > 0 ? `integer from ${minimum}` : String(schema.type)
}

function buildFieldRows(shape: z.ZodRawShape): string[][] {
  const { properties = {}, required = [] } = z.toJSONSchema(z.object(shape), { io: 'input' })
  return Object.entries(properties as Record<string, Schema>).map(([name, schema]) => [
    renderCode(name),
    describeType(schema),
    required.includes(name)
      ? 'required'
      : schema.default === undefined
        ? ''
        : renderCode(JSON.stringify(schema.default)),
    schema.description ?? '',
  ])
}

/** Arguments shared with an earlier tool are linked instead of repeated. */
function renderToolSection(tool: Tool, index: number): string {
  const shape: z.ZodRawShape = tool.input.shape
  const listSharedArguments = (other: Tool) =>
    Object.keys(shape).filter((name) => other.input.shape[name] === shape[name])
  const parent = tools.slice(0, index).find((other) => listSharedArguments(other).length > 5)
  const inheritedNames = parent ? listSharedArguments(parent) : []
  const ownRows = buildFieldRows(
    Object.fromEntries(Object.entries(shape).filter(([name]) => !inheritedNames.includes(name))),
  )
  return [
    `### ${tool.name}`,
    tool.description,
    ownRows.length > 0 && renderTable(['Argument', 'Type', 'Default', 'Notes'], ownRows),
    tool.advancedArguments &&
      `The core toolset accepts, but does not list: ${tool.advancedArguments.map(renderCode).join(', ')}.`,
    parent && `As in [${parent.name}](#${parent.name}): ${inheritedNames.map(renderCode).join(', ')}.`,
  ]
    .filter(Boolean)
    .join('\n\n')
}

function renderToolsPage(): string {
  const overview = tools.map((tool) => [
    `[${tool.name}](#${tool.name})`,
    tool.title,
    tool.scope,
    [
      tool.core && 'core',
      tool.effect === 'reads' && 'read-only',
      tool.replacedByResource && 'dropped by `resourceFirst`',
    ]
      .filter(Boolean)
      .join(', '),
  ])
  return `# Tools and resources

${GENERATED_NOTICE}

Every answer is one JSON object, given both as text and as \`structuredContent\`. A task that is running or has failed is an ordinary answer whose \`status\` says so and whose \`next\` says what to do. \`isError\`, with [\`{error, errorCode}\`](errors.md), is for a call that could not do its job, and for an \`agent_run\` whose own task failed. Times are milliseconds. [Evidence](evidence.md) explains a result.

Quoted numbers and flags, JSON in a string, \`null\` for "not given" and another letter case are all understood. An unknown argument is an error.

\`/mcp?toolset=core\` lists only the core tools, which suffice for most clients and cost them less context. The task tools publish an \`outputSchema\`. See [The MCP endpoint](mcp.md).

${renderTable(['Tool', 'Purpose', 'Scope', 'Notes'], overview)}

## Resources

Reading one takes the scope \`read\`. A subscription fires when the content changes.

${renderTable(
  ['URI', 'Content'],
  resources.map(({ uri, description }) => [renderCode(uri), description]),
)}

## Tools

${tools.map(renderToolSection).join('\n\n')}
`
}

function renderConfigurationPage(): string {
  const topics = Object.entries(sections).map(
    ([topic, shape]) =>
      `## ${topic}\n\n${renderTable(['Key', 'Type', 'Default', 'Meaning'], buildFieldRows(shape))}`,
  )
  return `# Configuration

${GENERATED_NOTICE}

The sidecar's home is \`$DSH_SIDECAR_HOME\`, by default \`$XDG_STATE_HOME/dsh-sidecar\` or \`~/.local/state/dsh-sidecar\`. Settings go in \`config.yml\` there, as flat keys. No file is needed to start.

\`\`\`yaml
workspaceRoots:
  - ~/code
maxConcurrent: 4
\`\`\`

Later sources win: the default, \`config.yml\`, what was saved from the [panel](panel.md), the environment, a flag (\`--host\`, \`--port\`, \`--root\`).

- Each key has a variable: \`maxQueue\` is \`${getEnvName('maxQueue')}\`. A list is comma-separated, or JSON.
- The secrets (${SECRET_KEYS.map(renderCode).join(', ')}) can also come from a file named by the variable with \`_FILE\` added, or from a systemd credential of the key's name.
- A relative path in \`config.yml\` starts at the home, and \`~\` is the user's.
- An unknown key stops the start, with a suggestion.
- SIGHUP reloads everything but \`queuePersistPath\` and \`queuePersistKey\`. A bad reload keeps the old settings.
- The plugin's row in dsh takes one key, \`home\`, for when dsh's environment does not name the sidecar's home.

${topics.join('\n\n')}
`
}

function renderErrorsPage(): string {
  const renderCodeTable = (descriptions: Record<string, string>) =>
    renderTable(
      ['Code', 'Meaning'],
      Object.entries(descriptions).map(([errorCode, description]) => [renderCode(errorCode), description]),
    )
  return `# Errors

${GENERATED_NOTICE}

Branch on \`errorCode\`, which is stable. Show \`error\` to the user: it names the cause and the next step, and its wording can change. Treat an unknown code as \`operation_failed\`.

\`\`\`json
{ "error": "Bad arguments for task_diff: taskId is required.", "errorCode": "invalid_input" }
\`\`\`

${renderTable(
  ['Source', 'Location of `error` and `errorCode`'],
  [
    ['A tool call', 'The answer, which has `isError`'],
    ['A resource, an MCP prompt or an unknown tool', 'The `data` of the JSON-RPC error'],
    ['A CLI command with `--json`', 'stdout'],
    ['A failed task', 'Its result, which has `status: "error"`'],
  ],
)}

While dsh is down, \`dsh_status\` has \`host.errorCode\`. A request that is rejected before its method runs, such as one with an invalid token, has an HTTP error status or a JSON-RPC code, and no \`errorCode\`.

## Failed calls

${renderCodeTable(CALL_ERRORS)}

## Failed tasks

A task can also fail with a code from the table above.

${renderCodeTable(TASK_ERRORS)}
`
}

/** Returns the text of each generated page, keyed by its repository path. */
export async function buildReferencePages(): Promise<Record<string, string>> {
  const options = { ...(await resolveConfig(import.meta.filename)), parser: 'markdown' }
  return {
    'docs/tools.md': await format(renderToolsPage(), options),
    'docs/errors.md': await format(renderErrorsPage(), options),
    'docs/configuration.md': await format(renderConfigurationPage(), options),
  }
}

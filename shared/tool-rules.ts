import { z } from 'zod'

/** Allows the tools whose name matches `pattern`, or denies them with the message `denial` for the model. */
export const ToolRule = z.object({
  /** `*` matches any characters. All other characters are literal. */
  pattern: z.string(),
  denial: z.string().optional(),
})
export type ToolRule = z.infer<typeof ToolRule>

function matchesPattern(toolName: string, pattern: string): boolean {
  const literals = pattern.split('*').map((literal) => literal.replace(/[$()+.?[\\\]^{|}]/g, '\\$&'))
  return new RegExp(`^${literals.join('.*')}$`, 's').test(toolName)
}

/** The first rule that matches `toolName` decides. Returns undefined if it allows the tool, or none matches. */
export function findToolDenial(rules: readonly ToolRule[], toolName: string): string | undefined {
  const denial = rules.find(({ pattern }) => matchesPattern(toolName, pattern))?.denial
  return denial && `Tool "${toolName}" is denied. ${denial}`
}

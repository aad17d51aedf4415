import type { Evidence } from '../../../shared/panel.ts'
import { Badge, Section, TextBlock } from '../components.tsx'
import { escapeControlCharacters } from '../control-characters.ts'
import { useMessages } from '../i18n/index.ts'

const SHORT_LIST_LENGTH = 8

export function VerifyBadge({ passed }: { passed: boolean }) {
  const { evidence: messages } = useMessages()
  return <Badge tone={passed ? 'success' : 'error'}>{passed ? messages.passed : messages.failed}</Badge>
}

/** What the sidecar measured, as opposed to what the agent reported. */
export function EvidenceSections({ evidence }: { evidence: Evidence }) {
  const { evidence: messages } = useMessages()
  const { setup, verify, commands, earlierCommands = 0, git } = evidence
  return (
    <>
      {setup && (
        <Section title={messages.setup}>
          <TextBlock showsEnd text={`$ ${setup.command}\n${setup.outputTail ?? ''}`} />
        </Section>
      )}
      <Section title={messages.verify} aside={verify && <VerifyBadge passed={verify.passed} />}>
        {!verify && <p className="sc-muted">{messages.notVerified}</p>}
        {verify?.problem && <p>{escapeControlCharacters(verify.problem)}</p>}
        {verify?.command && (
          <TextBlock showsEnd={!verify.passed} text={`$ ${verify.command}\n${verify.outputTail ?? ''}`} />
        )}
        {verify && verify.attempts > 1 && <p className="sc-muted">{messages.attempts(verify.attempts)}</p>}
      </Section>
      {commands.length > 0 && (
        <details open={commands.length <= SHORT_LIST_LENGTH}>
          <summary>
            <h2>{messages.commands(commands.length + earlierCommands)}</h2>
          </summary>
          {/* oxlint-disable-next-line jsx-a11y/no-noninteractive-tabindex */}
          <ol className="sc-lines sc-scrollable" tabIndex={0}>
            {earlierCommands > 0 && <li className="sc-muted">{messages.earlierCommands(earlierCommands)}</li>}
            {commands.map(({ command, exitCode }, index) => (
              <li key={index}>
                <code className="sc-grow">{escapeControlCharacters(command)}</code>
                <Badge tone={exitCode ? 'error' : 'neutral'}>
                  {exitCode == null ? messages.noExit : messages.exit(exitCode)}
                </Badge>
              </li>
            ))}
          </ol>
        </details>
      )}
      {git?.commits && (
        <Section title={messages.commits}>
          <ol className="sc-lines">
            {git.commits.map(({ commit, subject }) => (
              <li key={commit}>
                <code>{commit.slice(0, 7)}</code>
                <span className="sc-grow">{escapeControlCharacters(subject)}</span>
              </li>
            ))}
          </ol>
        </Section>
      )}
    </>
  )
}

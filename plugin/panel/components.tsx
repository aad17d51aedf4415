import { useState, type ButtonHTMLAttributes, type ReactNode } from 'react'
import type { Problem } from '../../shared/panel.ts'
import { escapeControlCharacters } from './control-characters.ts'
import { useMessages } from './i18n/index.ts'

const COPY_FEEDBACK_MS = 1500

export type Tone = 'success' | 'error' | 'warning' | 'active' | 'neutral'
export type ButtonVariant = 'default' | 'primary' | 'danger'

export function Button({
  variant = 'default',
  ...props
}: ButtonHTMLAttributes<HTMLButtonElement> & { variant?: ButtonVariant }) {
  return <button type="button" className={`sc-button sc-${variant}`} {...props} />
}

export function Badge({ tone, children }: { tone: Tone; children: ReactNode }) {
  return <span className={`sc-badge sc-${tone}`}>{children}</span>
}

export function CopyButton({ text }: { text: string }) {
  const messages = useMessages()
  const [isCopied, setCopied] = useState(false)
  const copyText = async () => {
    await navigator.clipboard.writeText(text)
    setCopied(true)
    setTimeout(() => setCopied(false), COPY_FEEDBACK_MS)
  }
  return (
    <button type="button" className="sc-copy" onClick={() => void copyText()}>
      <code>{text}</code>
      <span aria-live="polite">{isCopied ? messages.copied : messages.copy}</span>
    </button>
  )
}

export function ErrorMessage({ problem }: { problem: Problem | undefined }) {
  const messages = useMessages()
  if (!problem) return null
  const { code, message, conflicts } = problem
  return (
    <div role="alert" className="sc-notice sc-error">
      {conflicts ? (
        <>
          {messages.review.conflicts}
          <ul>
            {conflicts.map((path) => (
              <li key={path}>
                <code>{escapeControlCharacters(path)}</code>
              </li>
            ))}
          </ul>
        </>
      ) : code === 'rejected' ? (
        escapeControlCharacters(message)
      ) : (
        messages.problem[code]
      )}
    </div>
  )
}

/** Shows text verbatim. It is focusable, so that the keyboard can scroll it. */
function scrollToEnd(element: HTMLElement | null): void {
  element?.scrollTo(0, element.scrollHeight)
}

/** With `showsEnd`, it is initially scrolled to its last line, where a command reports its failure. */
export function TextBlock({
  text,
  isProse,
  showsEnd,
}: {
  text: string
  isProse?: boolean
  showsEnd?: boolean
}) {
  return (
    // oxlint-disable-next-line jsx-a11y/no-noninteractive-tabindex
    <pre
      className={isProse ? 'sc-text sc-prose' : 'sc-text'}
      tabIndex={0}
      ref={showsEnd ? scrollToEnd : undefined}
    >
      {escapeControlCharacters(text.replaceAll('\r\n', '\n').trimEnd())}
    </pre>
  )
}

export function Section({
  title,
  aside,
  children,
}: {
  title: string
  aside?: ReactNode
  children: ReactNode
}) {
  return (
    <section className="sc-stack sc-section" aria-label={title}>
      <div className="sc-row">
        <h2>{title}</h2>
        {aside}
      </div>
      {children}
    </section>
  )
}

/** Renders label and value pairs, omitting empty values. */
export function DescriptionList({ items }: { items: [label: string, value: ReactNode][] }) {
  return (
    <dl className="sc-description-list">
      {items
        .filter(([, value]) => value)
        .map(([label, value]) => (
          <div key={label}>
            <dt>{label}</dt>
            <dd>{typeof value === 'string' ? escapeControlCharacters(value) : value}</dd>
          </div>
        ))}
    </dl>
  )
}

export function TableHeader({ columns }: { columns: string[] }) {
  return (
    <thead>
      <tr>
        {columns.map((column) => (
          <th key={column}>{column}</th>
        ))}
      </tr>
    </thead>
  )
}

export function LineCounts({ added, removed }: { added: number; removed: number }) {
  return (
    <span className="sc-counts">
      <ins>+{added}</ins> <del>−{removed}</del>
    </span>
  )
}

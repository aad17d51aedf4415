import { getPanelUrl, type OpenPrompt, type Status } from '../../shared/panel.ts'
import { ErrorMessage } from './components.tsx'
import { StatusContext, useQuery, useScope } from './daemon-client.ts'
import { Link, LinkBaseContext, parseRoute, useEnvironment } from './environment.tsx'
import { useMessages } from './i18n/index.ts'
import { Prompts } from './prompts.tsx'
import { ReviewPage } from './review/review-page.tsx'
import { ServerStatus } from './server.tsx'
import { Settings } from './settings.tsx'
import { Attention, Availability } from './tasks/attention.tsx'
import { Plan } from './tasks/plan.tsx'
import { TaskList } from './tasks/task-list.tsx'

const TABS = ['tasks', 'attention', 'server', 'settings'] as const

/** The navigation, and the view that the route selects. */
export function Views() {
  const { isEmbedded } = useEnvironment()
  const { value: status, problem } = useQuery('status', {})
  const prompts = useQuery('prompts', {}).value?.prompts ?? []
  if (!status) return <ErrorMessage problem={problem} />
  return (
    <StatusContext.Provider value={status}>
      <LinkBaseContext.Provider value={isEmbedded ? getPanelUrl(status.endpoint) : ''}>
        <Navigation alertCount={prompts.length + status.outages.length} />
        <CurrentView status={status} prompts={prompts} />
      </LinkBaseContext.Provider>
    </StatusContext.Provider>
  )
}

function Navigation({ alertCount }: { alertCount: number }) {
  const messages = useMessages()
  const { section } = parseRoute(useEnvironment().route)
  const isAdmin = useScope('admin')
  const currentTab = TABS.find((tab) => tab === section) ?? 'tasks'
  return (
    <nav className="sc-tabs" aria-label="dsh-sidecar">
      {TABS.filter((tab) => tab !== 'settings' || isAdmin).map((tab) => (
        <Link key={tab} to={`/${tab}`} aria-current={tab === currentTab ? 'page' : undefined}>
          {messages.tabs[tab]}
          {tab === 'attention' && <span className="sc-alert-count">{alertCount || ''}</span>}
        </Link>
      ))}
    </nav>
  )
}

/** Prompts precede all other content of variable height, which would otherwise move their buttons. */
function CurrentView({ status, prompts }: { status: Status; prompts: OpenPrompt[] }) {
  const { section, id, query } = parseRoute(useEnvironment().route)
  if (section === 'server') return <ServerStatus status={status} />
  if (section === 'settings') return <Settings endpoint={status.endpoint} />
  if (section === 'plans' && id) return <Plan key={id} taskId={id} />
  if (id) return <ReviewPage key={id} taskId={id} prompts={prompts} />
  return (
    <>
      <Prompts prompts={prompts} />
      <Availability status={status} />
      {section === 'attention' ? <Attention /> : <TaskList query={query} />}
    </>
  )
}
